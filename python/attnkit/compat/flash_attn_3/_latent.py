"""Decoding with `qv`, whose keys are each token's values and then its own columns.

Serving engines keep both caches as the two parts of one tensor, which the kernels read in place.
Only real memory tells whether that is so, and so a compiler sees all of this as one operator.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit import attention_with_cache
from attnkit._frameworks import sum_dtype
from attnkit._torch.registration import define_operator
from attnkit._torch.tensors import _continues
from attnkit.masks import Mask


def _joined(k_cache: Tensor, v_cache: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The wider keys, and the table that finds them."""
    if _continues(v_cache, k_cache):
        shape = *k_cache.shape[:-1], v_cache.shape[-1] + k_cache.shape[-1]
        return v_cache.as_strided(shape, v_cache.stride()), table
    warnings.warn(
        "qv: each call copies the caches of its batch. To have them read in place, make v_cache "
        "the first columns of one tensor and k_cache the next.",
        stacklevel=1,
    )
    pages = len(k_cache)
    if table is not None and table.numel() < pages:
        named = table.flatten().clamp(0, pages - 1)
        k_cache, v_cache = k_cache[named], v_cache[named]
        copies = torch.arange(table.numel(), device=table.device).view(table.shape)
        table = copies.where(named.view(table.shape) == table, -1)
    return torch.cat([v_cache, k_cache], -1), table


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    mask_arrays: list[Tensor],
    mask_codes: Sequence[int],
    causal: bool,
    scale: float | None,
    softcap: float | None,
    batch_invariant: bool,
) -> Any:
    keys, block_table = _joined(k_cache, v_cache, block_table)
    return attention_with_cache(
        q,
        keys,
        keys[..., : v_cache.shape[-1]],
        lengths,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        mask=Mask.from_flat(mask_codes, mask_arrays) if mask_codes else None,
        causal=causal,
        scale=scale,
        softcap=softcap,
        batch_invariant=batch_invariant,
        return_lse=True,
    )


def _empty_results(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    lse = q.new_empty(rows, dtype=getattr(torch, sum_dtype(q)))
    return q.new_empty((*rows, v_cache.shape[-1])), lse


_operator = define_operator(
    "attend_to_joined_caches(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, "
    "Tensor? block_table, Tensor? cu_seqlens_q, Tensor[] mask_arrays, SymInt[] mask_codes, "
    "bool causal, float? scale, float? softcap, bool batch_invariant) -> (Tensor, Tensor)",
    _attend,
    _empty_results,
)


def attend_to_joined_caches(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, options: dict[str, Any]
) -> Any:
    """`(out, lse)` for a `q` that starts with `qv`, under keywords of `attention_with_cache`."""
    codes, arrays = ([], []) if options["mask"] is None else options["mask"].flat()
    indices = options["block_table"], options["cu_seqlens_q"], [x.value for x in arrays]
    settings = [options[name] for name in ("causal", "scale", "softcap", "batch_invariant")]
    return _operator(q, k_cache, v_cache, lengths, *indices, codes, *settings)
