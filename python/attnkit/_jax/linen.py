"""linen passes an `attention_fn` only the arguments that it names, so would lose its dropout."""

from types import FrameType

from attnkit._operation import Operation


def refuse_lost_dropout(operation: Operation, caller: FrameType | None) -> None:
    """linen passes `deterministic=False` only when it wants dropout."""
    if caller is None or caller.f_globals.get("__name__") != "flax.linen.attention":
        return
    if not operation.settings.get("deterministic") and "dropout_p" not in operation.settings:
        raise TypeError(
            "attention_fn: expected attnkit.flax.dot_product_attention, as Flax cannot pass its "
            "dropout to attnkit.attention"
        )
