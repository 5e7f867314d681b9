"""Registers code that communicates as a PyTorch operator, so torch.compile need not trace it."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def define_operator(
    schema: str, run: Function, fake: Function, backward: Function, save: Function | None = None
) -> None:
    """As `torch.library.custom_op`, whose first call spends seconds on importing the compiler."""
    name = schema[: schema.index("(")]
    qualified = f"attnkit::{name}"
    torch.library.define(qualified, schema.removeprefix(name), tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, backward, setup_context=save)
