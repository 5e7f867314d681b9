"""PyTorch tensors that hold memory, while nothing watches PyTorch's operators."""

from typing import Any

from torch import Tensor, is_grad_enabled

from attnkit._frameworks import framework_of
from attnkit._frameworks.base import Array, Arrays, Framework, Pair, RowForm, Shape
from attnkit._operation import Operation
from attnkit._torch import internals
from attnkit._torch.autograd import differentiate, tokens_first
from attnkit._torch.fast_path import fast_attention
from attnkit._torch.internals import is_any_autocast_enabled
from attnkit._torch.memory import allocator_beside, contiguous, out_and_lse
from attnkit._torch.tensors import PLAIN, TorchFramework, is_wrapper


class EagerTorchFramework(TorchFramework):
    """Calls the kernels directly. A small call's time is mostly spent here."""

    has_fast_path = True
    fast_attention = fast_attention
    is_wrapper = staticmethod(is_wrapper)
    hands_over = staticmethod(internals.needs_operators)
    wants_determinism = staticmethod(internals.are_deterministic_algorithms_enabled)

    def empty_like(self, like: Array) -> Array:
        layout = contiguous(like.shape, like.dtype)
        if like.stride() == layout[1]:
            return allocator_beside(like)(*layout)
        return super().empty_like(like)

    def uploads_for(self, like: Array) -> bool:
        return bool(like.is_cuda)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return allocator_beside(like)(*contiguous(shape, dtype or like.dtype))

    def empty_out_and_lse(self, q: Array, values: Shape, with_lse: bool, form: RowForm) -> Pair:
        allocate = allocator_beside(q)
        out, lse = out_and_lse(q.shape, q.stride() if form[3] else None, values, q.dtype, form)
        return allocate(*out), allocate(*lse) if with_lse else None

    def run(self, operation: Operation, inputs: Arrays) -> Any:
        # Most calls have nothing to convert or refuse, which one pass over the tensors shows.
        is_ready = not is_any_autocast_enabled()
        on_gpu, wanted = next(iter(inputs.values())).is_cuda, []
        for name, x in inputs.items():
            if type(x) not in PLAIN or not (x.is_cuda if on_gpu else x.is_cpu) or x.is_neg():
                if is_wrapper(x):
                    return _run_on(framework_of(name, x), operation, inputs)
                is_ready = False
                if not isinstance(x, Tensor):
                    continue
            if x.requires_grad:
                wanted.append(name)
        if is_ready:
            operation.complete(inputs)
        else:
            operation.prepare(inputs)
        if wanted and is_grad_enabled():
            return differentiate(operation, inputs, wanted)
        results = operation.forward(inputs)
        for name in operation.written:
            internals.increment_versions((inputs[name],))
        return operation.returned(results)


def _run_on(framework: Framework, operation: Operation, inputs: Arrays) -> Any:
    operation, swapped = tokens_first(operation)
    operation.framework = framework
    return swapped({"out": framework.run(operation, swapped(inputs))})["out"]


TORCH = EagerTorchFramework()
