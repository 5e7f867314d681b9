"""The keyword arguments that models hand down to their attention function."""

from collections.abc import Collection, Mapping

# These concern other parts of a model, or repeat what its mask already says.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "encoder_hidden_states",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)


def refuse_extras(extras: Mapping[str, object], ignore: Collection[str] = ()) -> None:
    """Raises `NotImplementedError` if any of `extras` is set and may change attention's result."""
    for name, value in extras.items():
        if value is None or value is False or name in _BYSTANDERS or name in ignore:
            continue
        if name == "output_attentions":
            raise NotImplementedError(
                "output_attentions: attnkit never forms the attention weights; "
                'use attn_implementation="eager"'
            )
        raise NotImplementedError(
            f"{name}: the model passes this to its attention function, which does not handle it"
        )
