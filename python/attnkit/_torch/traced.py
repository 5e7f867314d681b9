"""PyTorch tensors while something records PyTorch's operators."""

from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnkit._frameworks import Array, Arrays, Backward, torch_is_compiling
from attnkit._operation import Operation
from attnkit._torch import internals, operators
from attnkit._torch.autograd import refuse_other_transforms
from attnkit._torch.tensors import TorchFramework

# Inductor copies the second of two written inputs that share memory, and ignored its offset there.
_MISPLACES_COPIES_OF_VIEWS = torch.__version__ < "2.16"


def _draw_seed(like: Tensor) -> Tensor:
    # Inductor would swap `randint` for its own generator, which PyTorch 2.11 does not restore.
    # Two draws from `new_empty` would be merged as a common subexpression.
    seed: Tensor = torch.ops.aten.random(torch.empty(1, dtype=torch.int64, device=like.device))
    return seed


class TracedTorchFramework(TorchFramework):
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
        if seed is None and torch_is_compiling() and internals.has_memory_budget():
            # Only in a checkpoint does the compiler restore the generator before it draws again.
            return 0, checkpoint(_draw_seed, like, use_reentrant=False)
        return super().seed(seed, like)

    def run(self, operation: Operation, inputs: Arrays) -> Any:
        operation.prepare(inputs)
        if not torch_is_compiling():
            refuse_other_transforms(inputs.values())
        if torch_is_compiling() and _MISPLACES_COPIES_OF_VIEWS:
            for first, second in combinations(operation.written, 2):
                clash = f"{second}: shares a tensor with {first}"
                internals.refuse_inputs_that_share_memory(inputs[first], inputs[second], clash)
        wanted = [name for name, x in inputs.items() if x.requires_grad]
        if wanted and torch.is_grad_enabled():
            operation.refuse_gradients(wanted)
            operation.expect_backward()
        return operation.returned(operation.public(operators.forward(operation, inputs)))

    def run_backward(self, operation: Operation, call: Backward) -> Arrays:
        with torch.no_grad():
            return operators.backward(operation, call)


TRACED_TORCH = TracedTorchFramework()
