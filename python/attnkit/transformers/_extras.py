"""The keyword arguments that models hand down to their attention function."""

from collections.abc import Collection, Iterable, Mapping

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
        "special_tokens_mask",
        "token_type_ids",
        "use_cache",
    }
)
# These change attention's result, whether attnkit handles them or not.
_PARTICIPANTS = frozenset(
    {"attention_mask", "dropout", "is_causal", "scaling", "sliding_window", "softcap"}
    | {"alibi", "head_mask", "layer_head_mask", "position_bias", "s_aux", "sinks"}
    | {"block_indices", "cu_seq_lens_k", "cu_seq_lens_q", "indices"}
    | {"block_table", "cache", "k_cache", "v_cache"}  # Paged attention.
)


def names_to_ignore(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"ignore: expected a collection of names, got the string {names!r}")
    names = tuple(names)
    for name in names:
        if name in _PARTICIPANTS:
            raise ValueError(f"ignore: {name} changes the result of attention, so it must be used")
    return names


def refuse_extras(extras: Mapping[str, object], ignore: Collection[str] = ()) -> None:
    """Raises `NotImplementedError` if any of `extras` is set and may change attention's result."""
    ignore = names_to_ignore(ignore)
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
