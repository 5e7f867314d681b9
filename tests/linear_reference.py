"""Linear attention in plain PyTorch: the recurrence that defines it, and two closed forms."""

import itertools

import torch

# Its exponential is 0 in fp64, and it keeps the differences of sums finite.
LOG_DECAY_FLOOR = -800


def recurrence(q, k, v, log_decay, state, scale):
    """Arrays are [batch, heads, seq, ...]. Returns out and the final state."""
    outs = [v[:, :, :0]]
    for q_t, k_t, v_t, kept in zip(*(x.unbind(2) for x in (q, k, v, log_decay.exp())), strict=True):
        state = kept[..., None, None] * state + k_t[..., :, None] * v_t[..., None, :]
        outs.append(scale * q_t[..., None, :] @ state)
    return torch.cat(outs, 2), state


def quadratic(q, k, v, log_decay, state, scale, rounded=lambda x: x):
    """The same from all pairs of tokens at once. `rounded` acts on each operand of a product."""
    # Position 0 is the entering state. Summing each pair's own span keeps tiny gradients accurate.
    steps = torch.nn.functional.pad(log_decay.clamp_min(LOG_DECAY_FLOOR), (1, 0))
    spans = steps[..., None].expand(*steps.shape, steps.shape[-1]).tril(-1).cumsum(-2)
    decays = spans.exp().tril()
    weights = rounded(q @ k.mT * decays[..., 1:, 1:] * scale)
    out = weights @ v + decays[..., 1:, :1] * (q @ rounded(state * scale))
    written = k.mT @ rounded(v * decays[..., -1, 1:, None])
    return out, decays[..., -1:, :1] * state + written


def chunked(q, k, v, log_decay, state, scale, size, rounded=lambda x: x):
    """`quadratic` on one chunk after another."""
    outs = []
    for chunk in zip(*(x.split(size, 2) for x in (q, k, v, log_decay)), strict=True):
        out, state = quadratic(*chunk, state, scale, rounded)
        outs.append(out)
    return torch.cat(outs, 2), state


def reference_linear(
    form, q, k, v, slope=None, log_gate=None, state=None, scale=1.0, cu_seqlens=None
):
    """`attnkit.linear_attention` by one of the forms above, in the dtype of q."""
    log_decay = q.new_zeros(q.shape[:-1]) if log_gate is None else log_gate
    if slope is not None:
        log_decay = log_decay - slope
    if state is None:
        sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        state = q.new_zeros(sequences, *q.shape[-2:], v.shape[-1])
    if cu_seqlens is None:
        out, state = form(*(x.transpose(1, 2) for x in (q, k, v, log_decay)), state, scale)
        return out.transpose(1, 2), state

    out, finals = torch.zeros_like(v), [state[:0]]
    for index, (begin, end) in enumerate(itertools.pairwise(torch.as_tensor(cu_seqlens).tolist())):
        arrays = (x[None, begin:end].transpose(1, 2) for x in (q, k, v, log_decay))
        own_out, final = form(*arrays, state[index, None], scale)
        out[begin:end] = own_out[0].transpose(0, 1)
        finals.append(final)
    return out, torch.cat(finals)
