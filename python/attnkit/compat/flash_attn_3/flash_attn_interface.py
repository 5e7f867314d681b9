"""FlashAttention-3's functions, with the forward and backward that lie under them.

Context-parallel attention, such as that of diffusers, calls these itself.
"""

from torch import Tensor

from attnkit.compat.flash_attn import _passes
from attnkit.compat.flash_attn._arguments import check_buffer, score_options
from attnkit.compat.flash_attn._sequences import Sequences
from attnkit.compat.flash_attn_3._combine import flash_attn_combine
from attnkit.compat.flash_attn_3._kvcache import flash_attn_with_kvcache, get_scheduler_metadata
from attnkit.compat.flash_attn_3._options import with_no_splits
from attnkit.compat.flash_attn_3._training import (
    attend,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `out`, which is `out_` if that is given, lse and two empty tensors.

    It is `flash_attn_with_kvcache` if the call appends, turns or looks up its keys, or uses a part
    of each row of unpacked ones. Otherwise it is `flash_attn_varlen_func`.
    """
    window, descales = (window_size_left, window_size_right), (q_descale, k_descale, v_descale)
    of_steps = k_new, v_new, cu_seqlens_k_new, page_table, kv_batch_idx, rotary_cos, rotary_sin
    is_step = any(x is not None for x in of_steps)
    for name, given in (("cu_seqlens_k", cu_seqlens_k), ("seqused_q", seqused_q)):
        if is_step and given is not None:
            raise NotImplementedError(
                f"{name}: expected None with k_new, page_table, kv_batch_idx or rotary_cos, "
                "got a tensor"
            )
    if is_step or (seqused_k is not None and cu_seqlens_k is None and seqused_q is None):
        out, lse, *_ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k,
            page_table, cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, seqlens_rotary, *descales,
            softmax_scale, causal, window, attention_chunk, softcap, rotary_interleaved,
            num_splits=num_splits, return_softmax_lse=True,
        )  # fmt: skip
    else:
        sequences = Sequences(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k)
        sequences.check_longest(max_seqlen_q, max_seqlen_k)
        options = score_options(softmax_scale, causal, window, softcap, None) | {"return_lse": True}
        out, lse = attend(sequences, v, qv, descales, attention_chunk, options)
    if out_ is not None:
        check_buffer("out_", out_, out)
        out = out_.copy_(out)
    return with_no_splits(out, lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """As FlashAttention-2's. `sequed_q` and `sequed_k`, so spelled there, are the `seqused`."""
    sequences = Sequences(q, k, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    sequences.check_longest(max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, is_causal, window, softcap, None)
    return _passes.backward(
        sequences, v, dout, out, softmax_lse, (dq, dk, dv), deterministic=deterministic, **options
    )
