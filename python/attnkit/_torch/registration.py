"""The one way in which attnkit registers a PyTorch operator."""

from collections.abc import Callable
from typing import Any

import torch

from attnkit._torch.internals import hidden_from_compiler

Function = Callable[..., Any]


def define_operator(
    schema: str,
    run: Function,
    fake: Function,
    backward: Function | None = None,
    save: Function | None = None,
) -> Function:
    """Returns the operator. It may write to one argument, `Tensor(a!)[] written`."""
    name = schema[: schema.index("(")]
    qualified = f"attnkit::{name}"
    definition = torch.library.custom_op(
        qualified,
        run,
        mutates_args=["written"] if "!" in schema else [],
        # The kernel that it would register imports the compiler, even for an eager call.
        device_types=(),
        schema=schema.removeprefix(name),
    )
    torch.library.impl(qualified, "default", hidden_from_compiler(run))
    definition.register_fake(fake)
    if backward is not None:
        definition.register_autograd(backward, setup_context=save)
    packet, _, overload = name.partition(".")
    operator: Function = getattr(getattr(torch.ops.attnkit, packet), overload or "default")
    return operator
