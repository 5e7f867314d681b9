"""Attention from its definition, with the whole score matrix. It shares no code with attnkit."""

from dataclasses import dataclass

import torch


@dataclass
class Grid:
    """Coordinates of each score, which broadcast to [batch, heads, query tokens, key tokens]."""

    b: torch.Tensor  # the sequence
    h: torch.Tensor
    i: torch.Tensor  # the row within its sequence
    j: torch.Tensor  # the key within its sequence
    p: torch.Tensor  # the row's position among those keys
    q_token: torch.Tensor
    k_token: torch.Tensor
    together: torch.Tensor  # whether row and key are in one sequence
    packed: bool

    @classmethod
    def of(cls, q, k, cu_seqlens_q=None, cu_seqlens_k=None):
        def along(axis, count):
            return torch.arange(count, device=q.device).view([-1] + [1] * (3 - axis))

        q_len, k_len = q.shape[-3], k.shape[-3]
        h, rows, keys = along(1, q.shape[-2]), along(2, q_len), along(3, k_len)
        if cu_seqlens_q is None:
            together = torch.ones(q_len, k_len, dtype=torch.bool, device=q.device)
            p = rows + k_len - q_len
            return cls(along(0, len(q)), h, rows, keys, p, rows, keys, together, packed=False)

        cu_q, cu_k = (
            torch.as_tensor(offsets, device=q.device).long().contiguous()
            for offsets in (cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k)
        )
        of_row = torch.searchsorted(cu_q, rows, right=True) - 1
        of_key = torch.searchsorted(cu_k, keys, right=True) - 1
        b = of_row.clamp(0, len(cu_q) - 2)
        together = (of_row == of_key) & (of_row == b)
        i, j = rows - cu_q[b], keys - cu_k[of_key.clamp(min=0)]
        p = i + cu_k.diff()[b] - cu_q.diff()[b]
        return cls(b, h, i, j, p, rows, keys, together, packed=True)

    def read(self, array, block_size=1):
        """array[b, h, i // rows, j // keys], broadcasting. One size stands for both."""
        if not self.packed and block_size == 1:
            return array
        array = array.view((1,) * (4 - array.ndim) + array.shape)
        rows, keys = block_size if isinstance(block_size, tuple) else (block_size, block_size)
        at = self.b, self.h, self.i // rows, self.j // keys
        return array[tuple(x.clamp(0, n - 1) for x, n in zip(at, array.shape, strict=True))]

    def per_row(self, array):
        """A range mask's [Sq], [B, Sq] or [B, H, Sq] array."""
        return array[:, None, :, None] if array.ndim == 2 else array[..., None]


def _by_head(x, heads, step):
    x = x[None] if x.ndim == 3 else x
    return step(step(x).repeat_interleave(heads // max(x.shape[2], 1), 2)).transpose(1, 2)


def reference_scores(
    q,
    k,
    *,
    causal=False,
    sees=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    bias=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    step=lambda x: x,
):
    """[batch, heads, query tokens, key tokens], and -inf where hidden. `step` may round."""
    grid = Grid.of(q, k, cu_seqlens_q, cu_seqlens_k)
    q, k = (_by_head(x, q.shape[-2], step) for x in (q, k))
    scores = step(step(q @ k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale))
    if softcap is not None:
        scores = step(softcap * step(torch.tanh(step(scores / softcap))))
    if alibi_slopes is not None:
        slopes = torch.as_tensor(alibi_slopes, dtype=q.dtype, device=q.device)
        slopes = slopes[grid.h] if slopes.ndim == 1 else slopes[grid.b, grid.h]
        scores = step(scores - slopes * (grid.p - grid.j).abs())
    if bias is not None:
        scores = step(scores + grid.read(bias))
    visible = grid.together
    if causal:
        visible = visible & (grid.j <= grid.p)
    if sees is not None:
        visible = visible & sees(grid)
    return scores.masked_fill(~visible, -torch.inf)


def reference_attention(q, k, v, *, sinks=None, dropout_p=0.0, kept=None, rounding=None, **options):
    """Returns (out, lse). `sees` maps a Grid to booleans; `kept` is what dropout leaves.

    With `rounding`, each step's result and gradient is rounded to that dtype, exactly as PyTorch's
    own operators do in a 16-bit dtype, but at the speed of fp32.
    """

    def step(x):
        return x if rounding is None else x.to(rounding).to(x.dtype)

    cu_seqlens_q = options.get("cu_seqlens_q")
    grid = Grid.of(q, k, cu_seqlens_q, options.get("cu_seqlens_k"))
    scores = reference_scores(q, k, **options, step=step)
    v = _by_head(v, q.shape[-2], step)

    logits = scores
    if sinks is not None:
        sink = sinks[grid.h].expand(*scores.shape[:-1], 1)
        if grid.packed:
            owned = (grid.i >= 0) & (grid.q_token < cu_seqlens_q[-1])
            sink = sink.masked_fill(~owned, -torch.inf)
        logits = torch.cat([scores, sink], -1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)
    weights = step(logits.softmax(-1).masked_fill(empty, 0))[..., : scores.shape[-1]]
    if kept is not None:
        weights = step(weights * grid.read(kept) / (1 - dropout_p))
    out, lse = step(weights @ v).transpose(1, 2), lse[..., 0].transpose(1, 2)
    return (out[0], lse[0]) if grid.packed else (out, lse)
