"""FlashAttention-2's functions, with the forward and backward that lie under them.

Ring attention calls these itself. It fills in their arguments by reading their signatures.
"""

from torch import Tensor

from attnkit.compat.flash_attn import _passes
from attnkit.compat.flash_attn._arguments import (
    check_probs,
    fixes_splits,
    indices,
    score_options,
    with_probs,
)
from attnkit.compat.flash_attn._batched import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
)
from attnkit.compat.flash_attn._kvcache import flash_attn_with_kvcache
from attnkit.compat.flash_attn._paged import attend_to_pages
from attnkit.compat.flash_attn._sequences import Sequences, Tokens
from attnkit.compat.flash_attn._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `out`, lse of `[batch, heads, Sq]`, an empty tensor and the backward's `rng_state`.

    A row that sees no key has lse -inf, so that it has no weight in a merge.
    """
    check_probs(return_softmax, dropout_p, "return_softmax")
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    sequences, rng_state = Sequences(q, k), _passes.draw_rng_state(q, dropout_p)
    results = _passes.forward(sequences, v, rng_state, dropout_p=dropout_p, **options)
    return *with_probs(*results), rng_state


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` on packed sequences. Its lse is `[heads, query tokens]`.

    A sequence's keys are those from `leftpad_k` up to `seqused_k`. Tokens outside every sequence
    give 0, with or without `zero_tensors`. `num_splits` is read only with `block_table`.
    """
    check_probs(return_softmax, dropout_p, "return_softmax")
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    rng_state = _passes.draw_rng_state(q, dropout_p)
    if block_table is None:
        sequences = Sequences(q, k, cu_seqlens_q, cu_seqlens_k, None, seqused_k, leftpad_k)
        sequences.check_longest(max_seqlen_q, max_seqlen_k)
        results = _passes.forward(sequences, v, rng_state, dropout_p=dropout_p, **options)
    elif leftpad_k is not None:
        raise NotImplementedError("leftpad_k: expected None with block_table, got counts")
    else:
        queries = Tokens("q", q, "cu_seqlens_q", cu_seqlens_q)
        if seqused_k is None:
            lengths = indices("cu_seqlens_k", cu_seqlens_k, q, queries.batch + 1).diff()
        else:
            lengths = indices("seqused_k", seqused_k, q, queries.batch)
        options.update(cu_seqlens_q=queries.offsets, batch_invariant=fixes_splits(num_splits))
        results = attend_to_pages(
            q, k, v, lengths, dropout_p, block_table=block_table, return_lse=True, **options
        )
    return *with_probs(*results), rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrites `dq`, `dk` and `dv`, and returns each row's `dout . out`, shaped like lse.

    When `out` and lse cover more keys than `k` holds, the gradients are these keys' share.
    """
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options.update(dropout_p=dropout_p, deterministic=deterministic)
    return _passes.backward(
        Sequences(q, k), v, dout, out, softmax_lse, (dq, dk, dv), rng_state, **options
    )


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` on packed sequences. Tokens outside all of them always get 0."""
    sequences = Sequences(q, k, cu_seqlens_q, cu_seqlens_k)
    sequences.check_longest(max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options.update(dropout_p=dropout_p, deterministic=deterministic)
    return _passes.backward(
        sequences, v, dout, out, softmax_lse, (dq, dk, dv), rng_state, **options
    )


# There, these are the same functions as PyTorch operators. diffusers imports them.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
