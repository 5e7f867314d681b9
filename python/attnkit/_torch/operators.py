"""Makes PyTorch operators from the operations' declarations.

Autograd overlooks a list that holds None, so an operator takes the arrays that are present, and
flags, in the declared order, that say which those are. It ends with the `options`: the mask's
arrays, its codes, and the settings.

Saved programs hold these schemas, which therefore grow only in ways that a program cannot notice:
- A new input has a flag after the others. Flags that a call lacks count as false.
- A new setting comes last, with the default False or None.
- What an operator returns never changes. A call that requests results that were added later takes
  an overload named after them, such as `attention.max_logit`, which returns them after the others.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import combinations, compress
from typing import Any

import torch
from torch import Tensor

from attnkit._frameworks import Array, Arrays, Backward, Framework
from attnkit._operation import OPERATIONS, Inference, Operation
from attnkit._torch import flops, transforms
from attnkit._torch.eager import EagerTorchFramework
from attnkit._torch.internals import is_legacy_batched, may_be_transformed
from attnkit._torch.registration import define_operator
from attnkit._torch.tensors import TorchFramework
from attnkit.masks import Mask

# For each type of setting, its type in a schema and its value in a call that leaves it out.
_SCHEMA_TYPES: dict[object, tuple[str, object]] = {
    bool: ("bool", False),
    int: ("SymInt", 0),
    float: ("float", 0.0),
    str: ("str", ""),
    int | None: ("SymInt?", None),
    float | None: ("float?", None),
}
_Tensors = Sequence[Tensor]
_Flags = Sequence[bool]


class _InsideOperators(EagerTorchFramework):
    def empty_out_and_lse(self, q: Array, *layout: Any) -> tuple[Array, Array]:
        out, lse = super().empty_out_and_lse(q, *layout)
        # Kernels may write the terms of huge rows alone, but an operator's results must repeat.
        return out, lse.zero_() if lse is not None and lse.ndim == out.ndim else lse


_INSIDE = _InsideOperators()
_SYMBOLIC = TorchFramework()


def _options_schema(kind: type[Operation]) -> str:
    """The last settings have defaults, as far back as they are flags or may be None."""
    settings: list[str] = []
    has_default = True
    for name, of in reversed(list(kind.SETTINGS.items())):
        schema_type, absent = _SCHEMA_TYPES[of]
        has_default &= absent is None or absent is False
        settings.insert(0, f"{schema_type} {name}" + (f"={absent}" if has_default else ""))
    return ", ".join(["Tensor[] mask_arrays", "SymInt[] mask_codes", *settings])


def _flagged(names: Iterable[str], arrays: Arrays) -> tuple[list[Tensor], list[bool]]:
    return [arrays[name] for name in names if name in arrays], [name in arrays for name in names]


def _named(names: Iterable[str], given: _Flags, present: Iterable[Any]) -> Arrays:
    """Undoes `_flagged`. It takes no more from an iterator than it needs."""
    named = dict(zip(compress(names, given), present, strict=False))
    if len(named) != sum(given):
        raise ValueError("given: flags an array that is missing, or that needs a later attnkit")
    return named


class _Operator:
    """What an operation's forward and backward operators share."""

    def __init__(self, kind: type[Operation], results: tuple[str, ...]) -> None:
        self._kind, self._results = kind, results
        self._absent = {name: _SCHEMA_TYPES[of][1] for name, of in kind.SETTINGS.items()}

    def options(self, operation: Operation, inputs: Arrays) -> tuple[Any, ...]:
        codes, arrays = operation.flat_mask(inputs)
        return arrays, codes, *{**self._absent, **operation.settings}.values()

    def _operation(
        self, mask_arrays: _Tensors, codes: Sequence[int], *settings: Any, on: Framework = _INSIDE
    ) -> Operation:
        operation = self._outline(mask_arrays, codes, *settings)
        operation.framework = on
        operation.mask = Mask.from_flat(codes, mask_arrays) if codes else None
        return operation

    def _outline(self, mask_arrays: _Tensors, codes: Sequence[int], *settings: Any) -> Operation:
        """Good for shapes alone. The dispatcher drops the last settings if they are defaults."""
        named = dict(zip(self._absent, settings, strict=False))
        return self._kind(_SYMBOLIC, named, self._results)


class _BackwardOperator(_Operator):
    """Its arrays are the inputs, then the results if it reads them, then their gradients."""

    def __init__(self, kind: type[Operation]) -> None:
        super().__init__(kind, tuple(n for n in kind.RESULTS if n not in kind.without_gradient))
        arrays = "Tensor[] arrays, bool[] given, bool[] wanted"
        schema = f"{kind.name}_backward({arrays}, {_options_schema(kind)}) -> Tensor[]"
        self._operator = define_operator(schema, self._run, self._fake)
        flops.count_with(self._operator, self._flops)

    def call(self, call: Backward, options: Sequence[Any]) -> Arrays:
        inputs, results, upstream, wanted = call
        names = self._kind.inputs_of(len(inputs))
        arrays, given = _flagged(names, inputs)
        for part in (results, upstream) if self._kind.keeps_results else (upstream,):
            more_arrays, more_given = _flagged(self._results, part)
            arrays, given = arrays + more_arrays, given + more_given
        found = self._operator(arrays, given, [name in wanted for name in names], *options)
        return dict(zip([name for name in names if name in wanted], found, strict=True))

    def _run(self, arrays: _Tensors, given: _Flags, wanted: _Flags, *options: Any) -> list[Tensor]:
        names, present = self._kind.inputs_of(len(wanted)), iter(arrays)
        inputs, rest = _named(names, given[: len(wanted)], present), given[len(wanted) :]
        kept = len(rest) // 2 if self._kind.keeps_results else 0
        results = _named(self._results, rest[:kept], present)
        upstream = _named(self._results, rest[kept:], present)
        chosen = list(compress(names, wanted))
        gradients = self._operation(*options).backward(Backward(inputs, results, upstream, chosen))
        return [_unshared(gradients[name]) for name in chosen]

    def _fake(self, arrays: _Tensors, given: _Flags, wanted: _Flags, *options: Any) -> list[Tensor]:
        empty = self._outline(*options).empty_gradient
        return [empty(x) for x in compress(arrays, compress(wanted, given))]

    def _flops(self, arrays: _Tensors, given: _Flags, wanted: _Flags, *options: Any) -> Any:
        inputs = _named(self._kind.inputs_of(len(wanted)), given[: len(wanted)], arrays)
        return flops.of_pass(self._outline(*options), inputs, is_backward=True)


class _ForwardOperator(_Operator):
    """It takes the written inputs apart from the others, and computes all of its results."""

    def __init__(self, kind: type[Operation], name: str, results: tuple[str, ...]) -> None:
        super().__init__(kind, results)
        written = "Tensor(a!)[]" if kind.written else "Tensor[]"
        arrays = f"Tensor[] read, {written} written, bool[] given"
        returns = ", ".join(["Tensor"] * len(results))
        schema = f"{name}({arrays}, {_options_schema(kind)}) -> ({returns})"
        autograd = () if issubclass(kind, Inference) else (self._differentiate, self._save)
        self._operator = define_operator(schema, self._run, self._fake, *autograd)
        flops.count_with(self._operator, self._flops)

    def call(self, operation: Operation, inputs: Arrays) -> Arrays:
        written = self._kind.written
        unwritten = {name: x for name, x in inputs.items() if name not in written}
        read, given = _flagged(self._kind.inputs_of(len(inputs)), unwritten)
        changed = {name: inputs[name] for name in written}
        results = self._operator(read, [*changed.values()], given, *self.options(operation, inputs))
        if not self._results:
            return changed
        return changed | self._by_name(results if len(self._results) > 1 else (results,))

    def _by_name(self, results: Iterable[Any]) -> Arrays:
        return dict(zip(self._results, results, strict=True))

    def _inputs(self, read: _Tensors, written: _Tensors, given: _Flags) -> Arrays:
        inputs = _named(self._kind.inputs_of(len(given)), given, read)
        # AOTInductor passes None for an empty list.
        return inputs | dict(zip(self._kind.written, written or (), strict=True))

    def _returned(self, results: Arrays) -> Any:
        """An operator cannot return None for one of its results."""
        if not self._results:
            return None
        found: list[Any] = [results.get(name) for name in self._results]
        tensors = tuple(found[0].new_empty(0) if x is None else x for x in found)
        return tensors if len(tensors) > 1 else tensors[0]

    def _run(self, read: _Tensors, written: _Tensors, given: _Flags, *options: Any) -> Any:
        inputs = self._inputs(read, written, given)
        return self._returned(self._operation(*options).forward(inputs))

    def _fake(self, read: _Tensors, written: _Tensors, given: _Flags, *options: Any) -> Any:
        inputs = self._inputs(read, written, given)
        return self._returned(self._outline(*options).empty_results(inputs))

    def _flops(self, read: _Tensors, written: _Tensors, given: _Flags, *options: Any) -> Any:
        return flops.of_pass(self._outline(*options), self._inputs(read, written, given))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: _Tensors) -> None:
        read, _, given, mask_arrays, *ctx.constants = inputs
        kind, results = self._kind, self._by_name(output)
        ctx.mark_non_differentiable(
            *[results.pop(n) for n in kind.without_gradient if n in results]
        )
        kept = results if kind.keeps_results else {}
        ctx.names = list(self._inputs(read, (), given)), list(kept)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*read, *kept.values(), *mask_arrays)

    def _differentiate(self, ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        saved, (needed, *others) = iter(ctx.saved_tensors), ctx.needs_input_grad
        inputs, results = (dict(zip(names, saved, strict=False)) for names in ctx.names)
        options = list(saved), *ctx.constants
        outline = self._outline(*options)
        upstream = outline.public(outline.differentiable(self._by_name(gradients)))
        wanted = list(compress(inputs, needed))
        outline.refuse_gradients(wanted)
        call = Backward(inputs, results, upstream, wanted)
        is_batched = any(map(is_legacy_batched, upstream.values()))
        if torch.is_grad_enabled() or may_be_transformed() or is_batched:
            found = transforms.backward(self._operation(*options, on=_SYMBOLIC), call)
        else:
            found = _BACKWARD[self._kind.name].call(call, options)
        nothing = ([None] * len(x) if isinstance(x, list | tuple) else None for x in others)
        return [found.get(name) for name in inputs], *nothing


def _unshared(tensor: Tensor) -> Tensor:
    """An operator's results may not be parts of one array."""
    if tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _overload(kind: type[Operation], results: Collection[str]) -> str:
    later = [name for name, x in kind.RESULTS.items() if x.added_later and name in results]
    return kind.name + "." + "_".join(later) if later else kind.name


def _sets_of_results(kind: type[Operation]) -> Iterator[tuple[str, ...]]:
    later = [name for name, x in kind.RESULTS.items() if x.added_later]
    first = [name for name in kind.RESULTS if name not in later]
    for count in range(len(later) + 1):
        for chosen in combinations(later, count):
            yield *first, *chosen


_FORWARD: dict[str, _ForwardOperator] = {}
_BACKWARD: dict[str, _BackwardOperator] = {}


def define_operators(kind: type[Operation]) -> None:
    for results in _sets_of_results(kind):
        name = _overload(kind, results)
        _FORWARD[name] = _ForwardOperator(kind, name, results)
    if not issubclass(kind, Inference):
        _BACKWARD[kind.name] = _BackwardOperator(kind)


def forward(operation: Operation, inputs: Arrays) -> Arrays:
    return _FORWARD[_overload(type(operation), operation.requested)].call(operation, inputs)


def backward(operation: Operation, call: Backward) -> Arrays:
    operator = _BACKWARD[operation.name]
    return operator.call(call, operator.options(operation, call.inputs))


# Importing attnkit has declared them all.
for _kind in OPERATIONS.values():
    define_operators(_kind)
