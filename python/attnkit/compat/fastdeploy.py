"""FastDeploy's attention with one key end for each packed query."""

from attnkit import masks
from attnkit._frameworks import Array, Framework, mutable_framework_of
from attnkit._ops.attention import attention

__all__ = ["flash_attention_mask"]


def _by_head(framework: Framework, name: str, array: Array, heads: int, dim: int) -> Array:
    array = framework.adopt(name, array)
    if tuple(array.shape[1:]) not in ((heads, dim), (heads * dim,)):
        raise ValueError(
            f"{name}: expected shape [tokens, {heads}, {dim}] or [tokens, {heads * dim}], "
            f"got shape {list(array.shape)}"
        )
    return array.reshape(len(array), heads, dim)


def _indices(framework: Framework, name: str, value: Array, like: Array) -> Array:
    array = framework.place(name, value, like)
    if not str(array.dtype).endswith(("int32", "int64")):
        raise TypeError(f"{name}: expected dtype int32 or int64, got {array.dtype}")
    return array.reshape(-1)


def _interleave(framework: Framework, even: Array, odd: Array) -> Array:
    offsets = framework.empty(even, (len(even) + len(odd),))
    offsets[0::2], offsets[1::2] = even, odd
    return offsets


def flash_attention_mask(
    q_input: Array,
    k_input: Array,
    v_input: Array,
    cu_seq_q: Array,
    cu_seq_k: Array,
    seq_len_encoder: Array,
    mask: Array | None,
    head_num: int,
    kv_head_num: int,
    head_dim: int,
    max_seq_len: int,
    max_enc_len_this_time: int,
    max_dec_len_this_time: int,
) -> Array:
    """Returns `[tokens, head_num * head_dim]`.

    Packed query `t` sees the first `mask[t]` keys of its sequence; `mask=None` is bottom-right
    causal. Only the first `seq_len_encoder[b]` queries of sequence `b` are real: the rest give 0.
    V may have more tokens than K. The last three arguments only size FastDeploy's launch.
    """
    framework = mutable_framework_of("q_input", q_input)
    q = _by_head(framework, "q_input", q_input, head_num, head_dim)
    k = _by_head(framework, "k_input", k_input, kv_head_num, head_dim)
    v = _by_head(framework, "v_input", v_input, kv_head_num, head_dim)[: len(k)]
    q_offsets = _indices(framework, "cu_seq_q", cu_seq_q, q)
    k_offsets = _indices(framework, "cu_seq_k", cu_seq_k, q)
    real_queries = _indices(framework, "seq_len_encoder", seq_len_encoder, q)
    sequences = len(q_offsets) - 1
    if sequences < 0 or len(k_offsets) != len(q_offsets):
        raise ValueError(
            "cu_seq_q and cu_seq_k: expected one more offset than there are sequences in each, "
            f"got {len(q_offsets)} and {len(k_offsets)}"
        )
    if len(real_queries) < sequences:
        raise ValueError(f"seq_len_encoder: expected {sequences} counts, got {len(real_queries)}")

    real_ends = q_offsets[:-1] + real_queries[:sequences]
    if (
        str(q.device) == "cpu"
        and ((real_ends < q_offsets[:-1]) | (real_ends > q_offsets[1:])).any()
    ):
        raise ValueError(
            f"seq_len_encoder: expected counts that fit the sequences of cu_seq_q, "
            f"{q_offsets.tolist()}, got {real_queries.tolist()}"
        )

    # The queries after each sequence's real ones become a sequence of their own, with no keys.
    out = attention(
        q,
        k,
        v,
        causal=mask is None,
        mask=None if mask is None else masks.row_ends(_indices(framework, "mask", mask, q)),
        cu_seqlens_q=_interleave(framework, q_offsets, real_ends),
        cu_seqlens_k=_interleave(framework, k_offsets, k_offsets[1:]),
    )
    return out.reshape(len(q), head_num * head_dim)
