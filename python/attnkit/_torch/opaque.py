"""A call under torch.func that Dynamo puts into its graph as it is. This imports the compiler."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit._operation import OPERATIONS
from attnkit._torch import transforms
from attnkit._torch.tensors import TorchFramework
from attnkit._transforms.recipe import Operands, Recipe


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def transformed_in_graph(
    static: Sequence[Any], inputs: Sequence[Tensor], of_mask: Sequence[Tensor]
) -> list[Tensor]:
    name, settings, requested, codes, names = static
    recipe = Recipe(OPERATIONS[name], TorchFramework(), (*settings,), (*requested,), (*codes,))
    operands = Operands(OrderedDict(zip(names, inputs, strict=True)), (*of_mask,))
    made = transforms.forward(recipe, operands)
    return [made[name] for name in requested]
