"""Switches one recurrent layer, and leaves its class and its file as they are.

A layer finds its kernels by name in its file. It becomes an instance of a subclass that runs the
same code among other names, and so follows whatever transformers does with caches and projections.
"""

import functools
import inspect
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from attnkit.transformers import _rules
from attnkit.transformers._packing import KEYWORD, packing_of
from attnkit.transformers._subclass import stock_class, subclass, switch

_CONVOLUTION = "causal_conv1d_fn"
_HOOKS: dict[str, dict[str, Any]] = {
    "gated_delta": {
        "torch_chunk_gated_delta_rule": _rules.delta_rule,
        "torch_recurrent_gated_delta_rule": _rules.delta_rule,
    },
    "kda": {
        "chunk_kimi_delta_attention": _rules.delta_rule,
        "recurrent_kimi_delta_attention": _rules.delta_rule,
    },
    "mamba2": {
        "mamba2_chunk_scan": _rules.mamba2_scan,
        "mamba2_selective_state_update": _rules.mamba2_step,
        "mamba2_split_conv1d_scan_combined": _rules.no_fused_layer,
    },
}
# In transformers 5.27, these stand between a layer and its hooks.
_HELPERS = "causal_conv1d_forward", "mamba2_scan_forward"
_LIGHTNING = "transformers.models.minimax.modeling_minimax", "MiniMaxLightningAttention.forward"


def _wrapped_by(function: Any) -> Iterator[FunctionType]:
    """A function and all that its decorators hold. Not each of them sets `__wrapped__`."""
    function = type(function).forward if isinstance(function, nn.Module) else function
    if isinstance(function, FunctionType):
        yield function
        for cell in function.__closure__ or ():
            if _holds_function(cell) and cell.cell_contents is not function:
                yield from _wrapped_by(cell.cell_contents)


def _holds_function(cell: CellType) -> bool:
    return cell != CellType() and isinstance(cell.cell_contents, FunctionType)


def _bare(function: Any) -> FunctionType | None:
    """What a file of transformers' models defines, without its decorators."""
    for each in _wrapped_by(function):
        if each.__globals__.get("__name__", "").startswith("transformers.models."):
            return each
    return None


def _helpers_of(forward: FunctionType) -> dict[str, FunctionType]:
    called = [name for name in _HELPERS if name in forward.__code__.co_names]
    return {name: x for name in called if (x := _bare(forward.__globals__.get(name))) is not None}


def rule_of(kind: type[nn.Module]) -> str | None:
    """Which recurrence a class of layers computes, if attnkit can take its place."""
    forward = _bare(stock_class(kind).forward)
    if forward is None:
        return None
    if (forward.__module__, forward.__qualname__) == _LIGHTNING:
        return "lightning"
    functions = forward, *_helpers_of(forward).values()
    called = {name for function in functions for name in function.__code__.co_names}
    called &= set(forward.__globals__)
    return next((rule for rule, x in _HOOKS.items() if {*x, _CONVOLUTION} <= called), None)


def _copy(function: FunctionType, scope: dict[str, Any], closure: Any) -> FunctionType:
    # torch.compile keeps its graphs on the code object, so that is copied too.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _around(function: Any, old: FunctionType, new: FunctionType) -> Any:
    """The decorators that `function` has around `old`, around `new`."""
    if function is old:
        return new
    cells = [
        CellType(_around(cell.cell_contents, old, new))
        if _holds_function(cell) and old in _wrapped_by(cell.cell_contents)
        else cell
        for cell in function.__closure__
    ]
    return _copy(function, function.__globals__, tuple(cells))


def _with_hooks(decorated: Any, hooks: dict[str, Any]) -> Any:
    forward = _bare(decorated)
    assert forward is not None
    scope = forward.__globals__ | hooks
    del scope["__name__"]  # By it, torch.compile would go back to the file's own functions.
    scope[_CONVOLUTION] = functools.partial(_rules.short_convolution, scope[_CONVOLUTION])
    for name, helper in _helpers_of(forward).items():
        scope[name] = _copy(helper, scope, helper.__closure__)
    return _around(decorated, forward, _copy(forward, scope, forward.__closure__))


@functools.cache
def _switched_class(stock: type[nn.Module]) -> type[nn.Module]:
    rule = rule_of(stock)
    assert rule is not None
    run = (
        _rules.lightning_layer if rule == "lightning" else _with_hooks(stock.forward, _HOOKS[rule])
    )
    names = tuple(inspect.signature(stock.forward).parameters)[2:]

    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD not in kwargs:  # The layer is called without its model.
            inputs = dict(zip(names, args, strict=False)) | kwargs
            kwargs[KEYWORD] = packing_of(inputs, hidden_states)
        if kwargs[KEYWORD] is not None:
            kwargs[KEYWORD] = kwargs[KEYWORD].to(hidden_states.device)
        return run(self, hidden_states, *args, **kwargs)

    return subclass(stock, _switched_class, forward=forward)


def switch_recurrent(layer: nn.Module) -> None:
    switch(layer, _switched_class)
