"""Writes a public function's body, which sorts its arguments as its operation declares them.

Like a dataclass's `__init__`, the body is made as source, with a line for each parameter. A loop
over them would add a fifth to a small call's time, and PyTorch 2.11 cannot trace `locals()`.
"""

import inspect
import linecache
from collections.abc import Callable
from functools import update_wrapper
from inspect import Parameter
from typing import Any, TypeVar

import numpy as np

from attnkit._frameworks import Arrays, framework_of
from attnkit._operation import Operation
from attnkit.masks._mask import as_mask

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUMBERS = float, int, np.floating, np.integer

_SOURCE = """\
def {name}{signature}:
    framework = framework_of({leader!r}, {leader})
    {fast_path}
    inputs, settings, requested = {{}}, {{}}, {requested}
    {steps}
    operation = {kind}(framework, settings, requested, {mask})
    return {returned}
"""


def _sort_by_value(name: str, value: Any, inputs: Arrays, settings: dict[str, Any]) -> None:
    if isinstance(value, _NUMBERS):
        settings[name] = float(value)
    elif isinstance(value, (list, tuple)) and all(isinstance(x, _NUMBERS) for x in value):
        inputs[name] = np.array(value, np.float32)
    else:
        inputs[name] = value


def _step(kind: type[Operation], name: str, default: object) -> str:
    """The line that takes one argument into the call, unless it has a default of None or 0."""
    uses = [f"requested += ({n!r},)" for n, x in kind.RESULTS.items() if x.requested_by == name]
    if name in kind.INPUTS and name in kind.SETTINGS:
        uses.append(f"sort_by_value({name!r}, {name}, inputs, settings)")
    elif name in kind.INPUTS:
        uses.append(f"inputs[{name!r}] = {name}")
    elif name in kind.SETTINGS:
        uses.append(
            f"settings[{name!r}] = " + (f"bool({name})" if kind.SETTINGS[name] is bool else name)
        )
    elif name == "mask":
        uses.append("mask = as_mask(mask)")
    if not uses:
        raise TypeError(f"{name}: {kind.__name__} declares no such input, setting or result")
    if default is None or (name in kind.INPUTS and kind.INPUTS[name].optional):
        return f"if {name} is not None: {'; '.join(uses)}"
    if default == 0:
        return f"if {name if default is False else name + ' != 0'}: {'; '.join(uses)}"
    return "; ".join(uses)


def _shortcut(method: Callable[..., Any], parameters: list[Parameter]) -> str:
    """The method is called only if each argument that it lacks has its default."""
    taken = inspect.signature(method).parameters
    at_default = [
        f"{x.name} is None" if x.default is None else f"{x.name} == {x.default!r}"
        for x in parameters
        if x.name not in taken
    ]
    condition = " and ".join([*at_default, "framework.has_fast_path"])
    arguments = ", ".join(x for x in taken if any(x == each.name for each in parameters))
    return f"if {condition}: return framework.{method.__name__}({arguments})"


def entry_point(
    kind: type[Operation],
    variant: Callable[..., type[Operation]] | None = None,
    fast_path: Callable[..., Any] | None = None,
) -> Callable[[_Function], _Function]:
    """Makes a function that has only a docstring run the operation, and sets `kind.describe`.

    Args:
        kind: Declares each parameter but `mask`.
        variant: Picks a subclass of it, from the `framework` or the arguments that it names.
        fast_path: The method of a framework that serves the calls whose arguments it names.
    """
    choice = f"variant({', '.join(inspect.signature(variant).parameters)})" if variant else "kind"

    def define(name: str, parameters: list[Parameter], returned: str, shortcut: str = "") -> Any:
        defaults = {x.name: x.default for x in parameters}
        source = _SOURCE.format(
            name=name,
            leader=kind.leader,
            signature=inspect.Signature(parameters),
            fast_path=shortcut,
            requested=tuple(n for n, x in kind.RESULTS.items() if not x.requested_by),
            steps="\n    ".join(_step(kind, *x) for x in defaults.items()),
            kind=choice,
            mask="mask" if "mask" in defaults else None,
            returned=returned,
        )
        file = f"<attnkit.{name} -> {returned}>"
        linecache.cache[file] = len(source), None, source.splitlines(True), file  # for tracebacks
        helpers = {
            "framework_of": framework_of,
            "as_mask": as_mask,
            "sort_by_value": _sort_by_value,
        }
        scope: dict[str, Any] = {"kind": kind, "variant": variant, **helpers}
        exec(compile(source, file, "exec"), scope)
        return scope[name]

    def implement(function: _Function) -> _Function:
        name, public = function.__name__, inspect.signature(function).parameters
        parameters = [x.replace(annotation=x.empty) for x in public.values()]
        private = [
            Parameter(setting, Parameter.KEYWORD_ONLY, default=False if of is bool else None)
            for setting, of in kind.SETTINGS.items()
            if setting not in public
        ]
        kind.describe = define(name, parameters + private, "operation, inputs")
        shortcut = _shortcut(fast_path, parameters) if fast_path else ""
        body: _Function = define(name, parameters, "framework.run(operation, inputs)", shortcut)
        update_wrapper(body, function)
        return body

    return implement
