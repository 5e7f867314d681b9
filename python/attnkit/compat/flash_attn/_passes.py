"""A forward and a backward as calls of their own, for callers that merge results between them."""

from typing import Any

import torch
from torch import Tensor

from attnkit._ops.attention import Attention
from attnkit.compat.flash_attn._arguments import check_axes, check_buffer, drops, indices
from attnkit.compat.flash_attn._sequences import Sequences


def draw_rng_state(q: Tensor, dropout_p: float) -> Tensor:
    """Its first number is the seed. That stays on the device, where the kernels read it."""
    if not drops(dropout_p):
        return q.new_zeros(2, dtype=torch.int64)
    return torch.randint(2**63 - 1, (2,), device=q.device)


def forward(
    sequences: Sequences, v: Tensor, rng_state: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Gives `out` and lse in attnkit's layout. `options` are those of `attention`."""
    operation, inputs = _describe(sequences, v, rng_state, options | {"return_lse": True})
    out, lse = operation.framework.run(operation, inputs)
    return sequences.unpack(sequences.queries, out), sequences.unpack(sequences.queries, lse)


@torch.no_grad()
def backward(
    sequences: Sequences,
    v: Tensor,
    dout: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    buffers: tuple[Tensor | None, Tensor | None, Tensor | None],
    rng_state: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Fills those of dq, dk and dv that are given, and returns each row's `dout . out`."""
    queries, keys = sequences.queries, sequences.keys
    *rows, heads, _ = queries.array.shape
    check_axes("out", out, *rows, heads, "v_dim")
    check_axes("dout", dout, *out.shape)
    check_axes("softmax_lse", softmax_lse, *rows[:-1], heads, rows[-1])
    arrays = queries.array, keys.array, v
    for name, buffer, like in zip(("dq", "dk", "dv"), buffers, arrays, strict=True):
        if buffer is not None:
            check_buffer(name, buffer, like)

    operation, inputs = _describe(sequences, v, rng_state, options)
    results = {"out": sequences.pack(queries, out), "lse": sequences.pack(queries, softmax_lse.mT)}
    upstream = {"out": sequences.pack(queries, dout)}
    gradients = operation.gradients(inputs, results, upstream, ("q", "k", "v"))
    for buffer, gradient, tokens in zip(buffers, gradients, (queries, keys, keys), strict=True):
        if buffer is not None:
            buffer.copy_(sequences.unpack(tokens, gradient))
    # The zero widens the product, with no wide copy of either factor.
    return torch.addcmul(softmax_lse.new_zeros(1), dout, out).sum(-1).mT.contiguous()


def _describe(
    sequences: Sequences, v: Tensor, rng_state: Tensor | None, options: dict[str, Any]
) -> Any:
    q, k, v = sequences.pack_qkv(sequences.queries.array, sequences.keys.array, v)
    options |= sequences.offsets | {"alibi_slopes": sequences.by_sequence(options["alibi_slopes"])}
    dropout_p = options.pop("dropout_p", 0.0)
    if not drops(dropout_p):
        return Attention.describe(q, k, v, **options)
    if rng_state is None:
        raise ValueError("rng_state: expected the forward call's, to repeat its dropout, got None")
    operation, inputs = Attention.describe(q, k, v, dropout_p=dropout_p, seed=0, **options)
    return operation, inputs | {"seed_offset": indices("rng_state", rng_state, q, 2)[:1]}
