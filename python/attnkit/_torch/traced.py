"""PyTorch tensors of a subclass, or while something records or transforms PyTorch's operators."""

from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnkit._frameworks import Array, Arrays, Backward, torch_is_compiling
from attnkit._frameworks.rehearsal import stand_ins
from attnkit._operation import Operation
from attnkit._torch import internals, jagged, operators, transforms
from attnkit._torch.registration import refuse_transforms
from attnkit._torch.tensors import TorchFramework
from attnkit._transforms.recipe import split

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
        return operation.returned(self._results(operation, inputs))

    def run_forward(self, operation: Operation, inputs: Arrays) -> Arrays:
        return operators.forward(operation, inputs)

    def run_backward(self, operation: Operation, call: Backward) -> Arrays:
        with torch.no_grad():
            return operators.backward(operation, call)

    def _results(self, operation: Operation, inputs: Arrays) -> Arrays:
        if any(x.is_nested for x in inputs.values()):
            return jagged.as_packed(self._results, operation, inputs)
        if any(hasattr(x, "device_mesh") for x in inputs.values()):
            from attnkit._torch.dtensor import on_shards

            return on_shards(self._results, operation, inputs)
        if internals.is_exporting_to_onnx():
            from attnkit._torch.onnx import in_standard_operators

            return in_standard_operators(operation, inputs)
        if not torch_is_compiling():
            if type(leader := next(iter(inputs.values()))) is Tensor and leader.is_meta:
                operation.rehearse(stand_ins(inputs, {}))
        elif _MISPLACES_COPIES_OF_VIEWS:
            for first, second in combinations(operation.written, 2):
                clash = f"{second}: shares a tensor with {first}"
                internals.refuse_inputs_that_share_memory(inputs[first], inputs[second], clash)
        if internals.may_be_transformed():
            if not operation.written:
                return _transformed(operation, inputs)
            refuse_transforms(operation.function, inputs.values())
        wanted = [name for name, x in inputs.items() if x.requires_grad]
        if wanted and torch.is_grad_enabled():
            operation.refuse_gradients(wanted)
            operation.expect_backward()
        return operation.public(self.run_forward(operation, inputs))


def _transformed(operation: Operation, inputs: Arrays) -> Arrays:
    """Dynamo cannot trace a function with rules for vmap and jvp, but AOTAutograd can."""
    if not torch_is_compiling():
        return transforms.forward(*split(operation, inputs))
    from attnkit._torch.opaque import transformed_in_graph

    codes, of_mask = operation.flat_mask(inputs)
    static = operation.name, [*operation.settings.items()], operation.requested, codes, [*inputs]
    made = transformed_in_graph(static, [*inputs.values()], of_mask)
    return dict(zip(operation.requested, made, strict=True))


TRACED_TORCH = TracedTorchFramework()
