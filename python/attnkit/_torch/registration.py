"""The one way in which attnkit registers a PyTorch operator."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkit._torch import internals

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
    torch.library.impl(qualified, "default", internals.hidden_from_compiler(run))
    definition.register_fake(fake)
    if backward is not None:
        definition.register_autograd(backward, setup_context=save)
    packet, _, overload = name.partition(".")
    operator: Function = getattr(getattr(torch.ops.attnkit, packet), overload or "default")

    def refuse_tangents(*arguments: Any) -> None:
        """PyTorch's autograd kernel would drop them silently."""
        leaves = internals.tree_leaves(arguments) if internals.may_be_transformed() else ()
        if any(map(_has_tangent, leaves)):
            raise NotImplementedError(f"{qualified} takes no tangents; call attnkit's function")

    internals.guard_autograd(definition, refuse_tangents)
    return operator


def refuse_transforms(function: str, arrays: Iterable[Tensor]) -> None:
    """For a function that has no rules for them."""
    if any(internals.is_func_wrapper(x) or _has_tangent(x) for x in arrays):
        raise NotImplementedError(f"{function} takes no tangents and no torch.func transform")


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
