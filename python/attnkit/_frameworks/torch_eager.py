"""PyTorch tensors that hold memory, while nothing watches PyTorch's operators."""

from collections.abc import Sequence

import torch
from torch import is_grad_enabled

from attnkit._frameworks.base import Array, Shape
from attnkit._frameworks.torch_autograd import differentiate, refuse_other_transforms
from attnkit._frameworks.torch_memory import allocator_beside, contiguous, out_and_lse
from attnkit._frameworks.torch_plain import attend_plainly
from attnkit._frameworks.torch_tensors import TorchFramework
from attnkit._operation import Operation


class EagerTorchFramework(TorchFramework):
    """Calls the kernels directly. A small call's time is mostly spent here."""

    has_short_ways = True
    attend_plainly = attend_plainly
    wants_determinism = staticmethod(torch._C._get_deterministic_algorithms)

    def uploads_for(self, like: Array) -> bool:
        return bool(like.is_cuda)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return allocator_beside(like)(*contiguous(shape, dtype or like.dtype))

    def empty_out_and_lse(
        self,
        q: Array,
        values: Shape,
        with_lse: bool,
        lse_dtype: str | None = None,
        heads_first: bool = False,
        with_terms: bool = False,
    ) -> tuple[Array, Array]:
        allocate = allocator_beside(q)
        out, lse = out_and_lse(q.shape, values, q.dtype, lse_dtype, heads_first, with_terms)
        return allocate(*out), allocate(*lse) if with_lse else None

    def run(
        self, operation: Operation, inputs: Sequence[Array], with_lse: bool = True
    ) -> tuple[Array, ...]:
        refuse_other_transforms(inputs)
        if is_grad_enabled():
            for array in inputs:
                if array is not None and array.requires_grad:
                    return differentiate(operation, inputs, with_lse)
        results = operation.forward(inputs, with_lse)
        if operation.written:
            torch.autograd.graph.increment_version([inputs[at] for at in operation.written])
        return results


TORCH = EagerTorchFramework()
