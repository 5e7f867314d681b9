"""All of PyTorch's private names that attnkit uses. Check this module against each new release."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.library import _scoped_library
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Pre-releases, such as those in NGC's containers, come before "2.10".
if torch.__version__ < "2.10.dev0":
    raise ImportError(f"attnkit needs PyTorch 2.10 or later, got {torch.__version__}")

_CORE: Any = torch._C

# Their public forms, where there are any, cost an eager call more time.
is_any_autocast_enabled = _CORE._is_any_autocast_enabled
are_deterministic_algorithms_enabled = _CORE._get_deterministic_algorithms
are_func_transforms_active = _CORE._are_functorch_transforms_active
increment_versions = _CORE._increment_version
current_gpu = getattr(_CORE, "_cuda_getDevice", torch.cuda.current_device)
_dispatch_mode_count, is_jit_tracing = _CORE._len_torch_dispatch_stack, _CORE._is_tracing

# Inductor's compiled code allocates with these. They skip the argument parser and the dispatcher.
_INDUCTOR = getattr(getattr(_CORE, "_dynamo", None), "guards", None)
empty_on_cpu = getattr(_INDUCTOR, "_empty_strided_cpu", None)
empty_on_current_gpu = getattr(_INDUCTOR, "_empty_strided_cuda", None)
# And it makes views with this, whose offset counts from the tensor's own.
reinterpret = getattr(_INDUCTOR, "_reinterpret_tensor", None)

# `is_grads_batched` and `vectorize=True` map with an older vmap than torch.func's.
is_legacy_batched = _CORE._functorch.is_legacy_batchedtensor
with_legacy_batch = torch._add_batch_dim

DisableTorchFunctionSubclass = _CORE.DisableTorchFunctionSubclass
is_alias_of = _CORE._is_alias_of
scoped_library = _scoped_library
assert_async = torch._assert_async


def needs_operators(array: Tensor) -> Any:
    """Whether something records or transforms PyTorch's operators, or the tensor has no memory."""
    return (
        _dispatch_mode_count()
        or is_jit_tracing()
        or forward_ad._current_level >= 0
        or are_func_transforms_active()
        or array.is_meta
    )


def is_plain_backward(upstream: Tensor) -> bool:
    """Whether nothing differentiates, records or maps it, so that it can call the kernels."""
    return not (
        is_grad_enabled()
        or _dispatch_mode_count()
        or forward_ad._current_level >= 0
        or are_func_transforms_active()
        or is_legacy_batched(upstream)
    )


def may_be_transformed() -> bool:
    return bool(forward_ad._current_level >= 0 or are_func_transforms_active())


def count_func_jvps() -> int:
    levels = _CORE._functorch.get_interpreter_stack() or ()
    return sum(level.key() == _CORE._functorch.TransformType.Jvp for level in levels)


def is_func_wrapper(tensor: Tensor) -> bool:
    return bool(_CORE._functorch.is_functorch_wrapped_tensor(tensor))


def without_legacy_batch(tensors: list[Tensor]) -> tuple[list[Tensor], list[int | None], int]:
    """The tensors with the mapped axis first, that axis of each, and the level of the map."""
    dims = [0 if is_legacy_batched(x) else None for x in tensors]
    mapped = tensors[dims.index(0)]
    # No function tells a tensor's level, and a backward's threads do not see the current one.
    for level in range(1, 64):
        if not is_legacy_batched(torch._remove_batch_dim(mapped, level, 1, 0)):
            plain = [
                torch._remove_batch_dim(x, level, 1, 0) if is_legacy_batched(x) else x
                for x in tensors
            ]
            return plain, dims, level
    raise NotImplementedError("attnkit takes no nested is_grads_batched; use torch.vmap")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the slow Python that some releases put around it for torch.func."""
    apply: Callable[..., Any] = vars(_CORE._FunctionBase)["apply"].__get__(None, function)
    return apply


def jagged_axis(tensor: Any) -> int:
    return int(tensor._ragged_idx)


def jagged_like(values: Tensor, like: Any) -> Tensor:
    """It keeps the bounds on the lengths, which later operators would wait for the GPU to find."""
    bounds = like._maybe_min_seqlen, like._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), 1, *bounds
    )


def guard_autograd(definition: Any, check: Callable[..., None]) -> None:
    """Has a custom operator call `check` on its arguments before its autograd kernel."""
    kernel = torch._library.autograd.make_autograd_impl(definition._opoverload, definition)

    def guarded(keys: Any, *arguments: Any) -> Any:
        check(*arguments)
        return kernel(keys, *arguments)

    for key in "AutogradCPU", "AutogradCUDA":
        definition._lib.impl(definition._name, guarded, key, with_keyset=True)


def register_flops(operator: Any, formula: Callable[..., Any]) -> None:
    """Counters copy the formulas when they are made, which may be before the operator is."""
    from torch.utils import flop_counter

    packet = operator.overloadpacket
    flop_counter.flop_registry[packet] = formula

    def counted(mode: Any, *call: Any) -> Any:
        mode.counter.flop_registry.setdefault(packet, formula)
        return mode.__torch_dispatch__(*call)

    torch.library.register_torch_dispatch(operator, flop_counter._FlopCounterMode, counted)


def wrapper_subclass(kind: Any, shape: Any, like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def process_group_named(name: str) -> Any:
    return _CORE._distributed_c10d._resolve_process_group(name)


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which spends seconds on importing the compiler."""
    disabled = _disable_dynamo(partial(function))  # It cannot take a bound method.
    return lambda *given: (disabled if "torch._dynamo" in sys.modules else function)(*given)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_memory_budget() -> bool:
    """Whether the graph being compiled may recompute anything, random numbers included."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch._functorch.config.activation_memory_budget < 1 or any(
        "memory_budget" in key for key in region
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting_to_onnx() -> bool:
    """Dynamo would take PyTorch's own function to be false."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def refuse_inputs_that_share_memory(one: Tensor, other: Tensor, complaint: str) -> None:
    """For Dynamo to trace. It raises if both are inputs of the graph, and views of one tensor."""
    from torch._dynamo.comptime import comptime

    def while_tracing(context: Any) -> None:
        arrays = [context.get_local(name) for name in ("one", "other")]
        first, second = (array.as_fake().untyped_storage() for array in arrays)
        if first is second and all(x.as_proxy().node.op == "placeholder" for x in arrays):
            raise NotImplementedError(
                f"{context.get_local('complaint').as_python_constant()}, which torch.compile would "
                "corrupt before PyTorch 2.16; pass that whole tensor and split it inside the "
                "compiled function"
            )

    comptime(while_tracing)
