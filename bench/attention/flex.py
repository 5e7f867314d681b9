"""Compiled FlexAttention as a peer."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention, noop_mask

from bench.attention.problem import ROWS_PER_CHUNK, Shape, Visible
from bench.passes import Function

BLOCK = 128


def block_mask(visible: Visible, shape: Shape, device: torch.device) -> BlockMask:
    """What `create_block_mask` gives, without its gigabytes of temporaries."""
    keys = torch.arange(shape.k_len, device=device)
    counts = torch.cat(
        [
            visible(rows[:, None], keys).view(-1, BLOCK, shape.k_len // BLOCK, BLOCK).sum((1, 3))
            for rows in torch.arange(shape.q_len, device=device).split(ROWS_PER_CHUNK)
        ]
    )
    full = counts == BLOCK * BLOCK
    partial = (counts > 0) & ~full

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks[None, None].int()
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    def mask_mod(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return visible(i, j)

    return BlockMask.from_kv_blocks(
        *listed(partial),
        *listed(full),
        BLOCK_SIZE=BLOCK,
        mask_mod=mask_mod if partial.any() else noop_mask,
    )


def _alibi(slopes: Tensor, shape: Shape) -> Function:
    cached, causal = shape.k_len - shape.q_len, shape.causal

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        behind = i + cached - j
        return score - slopes[head] * (behind if causal else behind.abs())

    return score_mod


def flex(visible: Visible, shape: Shape, device: torch.device) -> Function:
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    # A backward that reuses its saved tensors' memory cannot be run twice.
    autograd_config.donated_buffer = False
    # A pool of compile workers would still be starting up while rows are timed.
    inductor_config.compile_threads = 1
    # Forgetting earlier masks keeps clear of the recompile limit, past which calls run eagerly.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    mask = block_mask(visible, shape, device)
    grouped = shape.heads != shape.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor, alibi_slopes: Tensor | None = None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        score_mod = None if alibi_slopes is None else _alibi(alibi_slopes, shape)
        out = compiled(q, k, v, score_mod, block_mask=mask, enable_gqa=grouped)
        assert isinstance(out, Tensor)
        return out.transpose(1, 2)

    return attend
