"""attnkit's operations as PyTorch operators, `torch.ops.attnkit.*`.

Calls take this way by themselves under torch.compile, torch.export and dispatch modes. Import the
module to name an operator, or before loading an exported program.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnkit._attention_call import AttentionCall
from attnkit._cache import AppendingCall, CacheCall
from attnkit._frameworks import Array, torch_is_compiling
from attnkit._frameworks.torch_autograd import refuse_double_backward, refuse_other_transforms
from attnkit._frameworks.torch_eager import EagerTorchFramework
from attnkit._frameworks.torch_tensors import TorchFramework
from attnkit._linear_call import LinearCall, LinearStep
from attnkit._merge import MergeCall
from attnkit._mla.call import MlaCall
from attnkit._mla.decode import MlaStep
from attnkit._operation import Inference, Operation
from attnkit.masks import Mask

__all__ = ["TORCH_OPS"]

_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    str: "str",
}
# Inductor copies the second of two written inputs that share memory, and ignored its offset there.
_MISPLACES_COPIES_OF_VIEWS = torch.__version__ < "2.16"
_Tensors = Sequence[Tensor]
_Flags = Sequence[bool]


class _InsideOperators(EagerTorchFramework):
    def empty_out_and_lse(self, q: Array, *layout: Any, **named: Any) -> tuple[Array, Array]:
        out, lse = super().empty_out_and_lse(q, *layout, **named)
        # Kernels may write the terms of huge rows alone, but an operator's results must repeat.
        return out, lse.zero_() if lse is not None and lse.ndim == out.ndim else lse


_INSIDE = _InsideOperators()


class _Operators:
    """The operators of one kind of operation.

    Autograd overlooks a list that holds None, so they take the arrays that are present, with flags
    that say which those are. The forward one takes the written inputs apart from the others; the
    backward one takes inputs, results and upstream gradients together. Both end with the
    `options`: the mask's arrays, its codes, and the settings.
    """

    def __init__(self, kind: type[Operation], name: str) -> None:
        self._kind = kind
        defaults = {setting: f"={value}" for setting, value in kind.setting_defaults.items()}
        settings = (
            f"{_SCHEMA_TYPES[of]} {setting}{defaults.get(setting, '')}"
            for setting, of in kind.setting_types.items()
        )
        options = ", ".join(["Tensor[] mask_arrays", "SymInt[] mask_codes", *settings])
        written = "Tensor(a!)[]" if kind.written else "Tensor[]"
        results = ", ".join(["Tensor"] * kind.result_count)
        self.forward = torch.library.custom_op(
            f"attnkit::{name}",
            self._run_forward,
            mutates_args=["written"] if kind.written else [],
            schema=f"(Tensor[] read, {written} written, bool[] given, {options}) -> ({results})",
        )
        self.forward.register_fake(self._empty_results)
        if issubclass(kind, Inference):
            return
        self.backward = torch.library.custom_op(
            f"attnkit::{name}_backward",
            self._run_backward,
            mutates_args=[],
            schema=f"(Tensor[] arrays, bool[] given, bool[] wanted, {options}) -> Tensor[]",
        )
        self.backward.register_fake(self._empty_gradients)
        self.backward.register_autograd(refuse_double_backward)
        self.forward.register_autograd(self._differentiate, setup_context=self._save)

    def _operation(
        self, mask_arrays: Sequence[Tensor], codes: Sequence[int], *settings: Any
    ) -> Any:
        mask = Mask.from_flat(codes, mask_arrays) if codes else None
        return self._kind(_INSIDE, self._completed(settings), mask)

    def _outline(self, settings: Sequence[Any]) -> Operation:
        """Good for shapes alone."""
        return self._kind(TORCH_OPS, self._completed(settings), None)

    def _completed(self, settings: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments if they have their default values."""
        left_out = list(self._kind.setting_types)[len(settings) :]
        return *settings, *(self._kind.setting_defaults[name] for name in left_out)

    def _inputs(self, read: _Tensors, written: _Tensors, given: _Flags) -> list[Tensor | None]:
        inputs = _spread(read, given)
        for at, array in zip(self._kind.written, written, strict=True):
            inputs[at] = array
        return inputs

    def _run_forward(self, read: _Tensors, written: _Tensors, given: _Flags, *options: Any) -> Any:
        return _as_returned(self._operation(*options).forward(self._inputs(read, written, given)))

    def _empty_results(
        self, read: _Tensors, written: _Tensors, given: _Flags, *options: Any
    ) -> Any:
        operation = self._outline(options[2:])
        return _as_returned(operation.empty_results(self._inputs(read, written, given)))

    def _run_backward(
        self, present: _Tensors, given: _Flags, wanted: _Flags, *options: Any
    ) -> list[Tensor]:
        arrays = _spread(present, given)
        inputs_end, upstream_start = len(wanted), -self._kind.result_count
        parts = arrays[:inputs_end], arrays[inputs_end:upstream_start], arrays[upstream_start:]
        gradients = self._operation(*options).backward(*parts, wanted)
        return [_unshared(x) for x in compress(gradients, wanted)]

    def _empty_gradients(
        self, present: _Tensors, given: _Flags, wanted: _Flags, *options: Any
    ) -> list[Tensor]:
        empty = self._outline(options[2:]).empty_gradient
        return [empty(x) for x in compress(_spread(present, given), wanted)]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: _Tensors) -> None:
        read, _, ctx.given, mask_arrays, *ctx.constants = inputs
        results = output if self._kind.keeps_results else ()
        ctx.ends = len(read), len(read) + len(results)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*read, *results, *mask_arrays)

    def _differentiate(self, ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        saved, (read_end, results_end) = list(ctx.saved_tensors), ctx.ends
        needed, *others = ctx.needs_input_grad
        wanted = [bool(x) for x in _spread(needed, ctx.given)]
        upstream = self._outline(ctx.constants[1:]).public(upstream)
        arrays = *_spread(saved[:read_end], ctx.given), *saved[read_end:results_end], *upstream
        found = self.backward(*_gathered(arrays), wanted, saved[results_end:], *ctx.constants)
        nothing = ([None] * len(x) if isinstance(x, list | tuple) else None for x in others)
        return _spread(found, needed), *nothing


def _as_returned(results: Sequence[Array]) -> Any:
    """An operator cannot return None."""
    tensors = tuple(results[0].new_empty(0) if x is None else x for x in results)
    return tensors if len(tensors) > 1 else tensors[0]


def _unshared(tensor: Tensor) -> Tensor:
    """An operator's results may not be parts of one array."""
    if tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _gathered(arrays: Sequence[Tensor | None]) -> tuple[list[Tensor], list[bool]]:
    return [x for x in arrays if x is not None], [x is not None for x in arrays]


def _spread(present: Sequence[Any], given: _Flags) -> list[Any]:
    """Undoes `_gathered`."""
    remaining = iter(present)
    return [next(remaining) if is_given else None for is_given in given]


def _refuse_inputs_that_share_memory(k_cache: Tensor, v_cache: Tensor) -> None:
    from torch._dynamo.comptime import comptime

    def while_tracing(context: Any) -> None:
        caches = [context.get_local(name) for name in ("k_cache", "v_cache")]
        first, second = (cache.as_fake().untyped_storage() for cache in caches)
        if first is second and all(x.as_proxy().node.op == "placeholder" for x in caches):
            raise NotImplementedError(
                "v_cache: shares a tensor with k_cache, which torch.compile would corrupt before "
                "PyTorch 2.16; pass that whole tensor and split it inside the compiled function"
            )

    comptime(while_tracing)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_memory_budget() -> bool:
    """Whether the graph being compiled may recompute anything, random numbers included."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch._functorch.config.activation_memory_budget < 1 or any(
        "memory_budget" in key for key in region
    )


def _draw_seed(like: Tensor) -> Tensor:
    # Inductor would swap `randint` for its own generator, which PyTorch 2.11 does not restore.
    # Two draws from `new_empty` would be merged as a common subexpression.
    seed: Tensor = torch.ops.aten.random(torch.empty(1, dtype=torch.int64, device=like.device))
    return seed


_OPERATORS: dict[type[Operation], _Operators] = {
    kind: _Operators(kind, kind.name)
    for kind in (AttentionCall, CacheCall, LinearCall, LinearStep, MergeCall, MlaCall, MlaStep)
}
_OPERATORS[AppendingCall] = _Operators(AppendingCall, "append_and_attend")


class TorchOpsFramework(TorchFramework):
    """Reaches the kernels through the operators. Dynamo can trace all that it does before them."""

    def adopt(self, name: str, value: object) -> Array:
        # The dispatcher resolves negated views, and shape inference may use the meta device.
        return value if isinstance(value, Tensor) else super().adopt(name, value)

    def place(self, name: str, value: object, like: Array) -> Array:
        if isinstance(value, Tensor):
            return value if value.is_floating_point() else value.to(like.device)
        if torch_is_compiling():
            return torch.as_tensor(np.asarray(value), device=like.device)
        return super().place(name, value, like)

    def seed(self, seed: Any, like: Array) -> tuple[int, Array]:
        if seed is None and torch_is_compiling() and _has_memory_budget():
            # Only in a checkpoint does the compiler restore the generator before it draws again.
            return 0, checkpoint(_draw_seed, like, use_reentrant=False)
        return super().seed(seed, like)

    def run(
        self, operation: Operation, inputs: Sequence[Array], with_lse: bool = True
    ) -> tuple[Array, ...]:
        if not torch_is_compiling():
            refuse_other_transforms(inputs)
        if torch.is_grad_enabled():
            wanted = [x is not None and x.requires_grad for x in inputs]
            operation.refuse_gradients(wanted)
            if any(wanted):
                operation.expect_backward()
        read, given = _gathered(
            [None if at in operation.written else x for at, x in enumerate(inputs)]
        )
        written = [inputs[at] for at in operation.written]
        if len(written) == 2 and torch_is_compiling() and _MISPLACES_COPIES_OF_VIEWS:
            _refuse_inputs_that_share_memory(*written)
        options = self._options(operation, inputs[0])
        results = _OPERATORS[type(operation)].forward(read, written, given, *options)
        return operation.public(results if operation.result_count > 1 else (results,), with_lse)

    def run_backward(
        self,
        operation: Operation,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        arrays = _gathered([*inputs, *results, *upstream])
        options = self._options(operation, inputs[0])
        with torch.no_grad():
            found = _OPERATORS[type(operation)].backward(*arrays, wanted, *options)
        return tuple(_spread(found, wanted))

    def _options(self, operation: Operation, like: Tensor) -> tuple[Any, ...]:
        codes, arrays = operation.flat_mask(like)
        return arrays, codes, *operation.settings


TORCH_OPS = TorchOpsFramework()
