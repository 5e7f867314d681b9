"""FastDeploy's attention with one range of keys for each packed query."""

import sys

import numpy as np

from attnkit import masks
from attnkit._frameworks import Array, Framework, mutable_framework_of, torch_is_compiling
from attnkit._ops.attention import attention

__all__ = ["flash_attention_mask", "flash_mask_attention"]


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


class _Batch:
    """What the two functions share, under the names that each gives to its first six arguments."""

    def __init__(self, arrays: dict[str, Array], heads: int, kv_heads: int, dim: int) -> None:
        q, k, v, of_q, of_k, real = arrays.items()
        self.framework = framework = mutable_framework_of(*q)
        self.q = _by_head(framework, *q, heads, dim)
        self.k = _by_head(framework, *k, kv_heads, dim)
        self.v = _by_head(framework, *v, kv_heads, dim)[: len(self.k)]
        q_offsets, k_offsets, counts = (self.indices(*x) for x in (of_q, of_k, real))
        sequences = len(q_offsets) - 1
        if sequences < 0 or len(k_offsets) != len(q_offsets):
            raise ValueError(
                f"{of_q[0]} and {of_k[0]}: expected one more offset than there are sequences in "
                f"each, got {len(q_offsets)} and {len(k_offsets)}"
            )
        if len(counts) < sequences:
            raise ValueError(f"{real[0]}: expected {sequences} counts, got {len(counts)}")

        real_ends = q_offsets[:-1] + counts[:sequences]
        if (
            str(self.q.device) == "cpu"
            and not torch_is_compiling()
            and ((real_ends < q_offsets[:-1]) | (real_ends > q_offsets[1:])).any()
        ):
            raise ValueError(
                f"{real[0]}: expected counts that fit the sequences of {of_q[0]}, "
                f"{q_offsets.tolist()}, got {counts.tolist()}"
            )
        # The queries after each sequence's real ones become a sequence of their own, with no keys.
        self.q_offsets = _interleave(framework, q_offsets, real_ends)
        self.k_offsets = _interleave(framework, k_offsets, k_offsets[1:])

    def indices(self, name: str, value: Array) -> Array:
        return _indices(self.framework, name, value, self.q)

    def attend(self, mask: masks.Mask | None) -> Array:
        return attention(
            self.q,
            self.k,
            self.v,
            causal=mask is None,
            mask=mask,
            cu_seqlens_q=self.q_offsets,
            cu_seqlens_k=self.k_offsets,
        )

    def write_real_rows(self, out: Array, attn_out: Array) -> None:
        library = np if isinstance(out, np.ndarray) else sys.modules["torch"]
        tokens = library.arange(len(out), device=out.device)
        # Real queries follow the offsets 0, 2, 4 and so on, but for the last.
        passed = library.searchsorted(self.q_offsets, tokens, side="right")
        is_real = (passed % 2 == 1) & (passed < len(self.q_offsets))
        is_real = is_real.reshape(len(out), *[1] * (attn_out.ndim - 1))
        attn_out[...] = library.where(is_real, out.reshape(attn_out.shape), attn_out)


def flash_mask_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    seq_lens_encoder: Array,
    attn_out: Array,
    attn_mask_offsets: Array | None = None,
    num_heads: int = 0,
    kv_num_heads: int = 0,
    head_dim: int = 128,
) -> None:
    """Fills `attn_out`, which is shaped as `q` may be and has any float dtype.

    Packed query `t` sees its sequence's keys from `attn_mask_offsets[2 * t]` up to
    `attn_mask_offsets[2 * t + 1]`; None is bottom-right causal. Only the first
    `seq_lens_encoder[b]` queries of sequence `b` are real: the other rows of `attn_out` keep their
    values.
    """
    arrays = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    for name, count in (("num_heads", num_heads), ("kv_num_heads", kv_num_heads)):
        if count < 1:
            raise ValueError(f"{name}: expected at least 1, got {count}")
    arrays["seq_lens_encoder"] = seq_lens_encoder
    batch = _Batch(arrays, num_heads, kv_num_heads, head_dim)
    tokens, framework = len(batch.q), batch.framework
    attn_out = framework.adopt_writable("attn_out", attn_out)
    if len(_by_head(framework, "attn_out", attn_out, num_heads, head_dim)) != tokens:
        raise ValueError(f"attn_out: expected {tokens} tokens like q, got {len(attn_out)}")
    if "float" not in str(attn_out.dtype):
        raise TypeError(f"attn_out: expected a float dtype, got {attn_out.dtype}")
    if attn_out.device != batch.q.device:
        raise ValueError(f"attn_out: expected device {q.device} like q, got {attn_out.device}")

    mask = None
    if attn_mask_offsets is not None:
        bounds = batch.indices("attn_mask_offsets", attn_mask_offsets)
        if len(bounds) < 2 * tokens:
            raise ValueError(
                f"attn_mask_offsets: expected a start and an end for each of {tokens} queries, "
                f"got {len(bounds)} numbers"
            )
        mask = masks.ranges(bounds[0 : 2 * tokens : 2], bounds[1 : 2 * tokens : 2])
    batch.write_real_rows(batch.attend(mask), attn_out)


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
    arrays = {"q_input": q_input, "k_input": k_input, "v_input": v_input}
    arrays |= {"cu_seq_q": cu_seq_q, "cu_seq_k": cu_seq_k, "seq_len_encoder": seq_len_encoder}
    batch = _Batch(arrays, head_num, kv_head_num, head_dim)
    out = batch.attend(None if mask is None else masks.row_ends(batch.indices("mask", mask)))
    return out.reshape(len(out), head_num * head_dim)
