"""vLLM's lightning attention, on `[batch, heads, seq, dim]` arrays."""

from attnkit._frameworks import Array, Framework, mutable_framework_of, sum_dtype
from attnkit._ops.linear import TOKENS_PER_BLOCK, LinearAttention, linear_attention_decode

__all__ = ["lightning_attention", "linear_decode_forward_triton"]


def _by_token(framework: Framework, **arrays: Array) -> list[Array]:
    for name, array in arrays.items():
        if framework.adopt(name, array).ndim != 4:
            raise ValueError(
                f"{name}: expected 4 axes [batch, heads, seq, dim], got shape {list(array.shape)}"
            )
    return [array.swapaxes(1, 2) for array in arrays.values()]


def _slopes(framework: Framework, name: str, rates: Array, q: Array) -> Array:
    rates = framework.place(name, rates, q)
    heads = q.shape[2]
    if tuple(rates.shape) not in ((heads,), (heads, 1, 1), (1, heads, 1, 1)):
        raise ValueError(
            f"{name}: expected shape [{heads}], [{heads}, 1, 1] or [1, {heads}, 1, 1], "
            f"got shape {list(rates.shape)}"
        )
    return rates.reshape(heads)


def _first_state(framework: Framework, history: Array, q: Array, v: Array) -> Array:
    history = framework.adopt("kv_history", history)
    shape = [len(q), *q.shape[2:], v.shape[3]]
    if list(history.shape) != shape:
        raise ValueError(
            f"kv_history: expected shape [batch, heads, dim, v_dim] = {shape}, "
            f"got shape {list(history.shape)}"
        )
    if not str(history.dtype).endswith("float16"):
        return history
    widened = framework.empty(history, history.shape, sum_dtype(q))
    widened[...] = history
    return widened


def lightning_attention(
    q: Array,
    k: Array,
    v: Array,
    ed: Array,
    block_size: int = 256,
    kv_history: Array | None = None,
) -> tuple[Array, Array]:
    """Returns `out`, `[batch, heads, seq, v_dim]`, and `[batch, heads, blocks + 1, dim, v_dim]`.

    The second holds the state entering each block of 256 tokens, then the final one. `ed` is each
    head's rate of decay, and `kv_history`, which is not changed, is the state before the first
    token. As in vLLM, `block_size` has no effect.
    """
    framework = mutable_framework_of("q", q)
    q, k, v = _by_token(framework, q=q, k=k, v=v)
    state = None if kv_history is None else _first_state(framework, kv_history, q, v)
    slope = _slopes(framework, "ed", ed, q)
    call, inputs = LinearAttention.describe(q, k, v, slope=slope, state=state, keeps_blocks=True)
    out, final_state, block_states = framework.run(call, inputs)

    batch, heads, *matrix = final_state.shape
    blocks = -(-q.shape[1] // TOKENS_PER_BLOCK)
    states = framework.empty(final_state, (batch, heads, blocks + 1, *matrix))
    states[:, :, :blocks] = block_states.reshape(batch, blocks, heads, *matrix).swapaxes(1, 2)
    states[:, :, blocks] = final_state
    return out.swapaxes(1, 2), states


def linear_decode_forward_triton(
    q: Array,
    k: Array,
    v: Array,
    kv_caches: Array,
    slope_rate: Array,
    slot_idx: Array,
    BLOCK_SIZE: int = 32,
) -> Array:
    """Takes `[batch, heads, 1, dim]` and returns `[batch, heads * v_dim]`.

    It updates `kv_caches[slot_idx[b]]` in place; slot -1 touches nothing and gives a zero row.
    `BLOCK_SIZE` only sizes vLLM's launch.
    """
    framework = mutable_framework_of("q", q)
    q, k, v = _by_token(framework, q=q, k=k, v=v)
    slope = _slopes(framework, "slope_rate", slope_rate, q)
    if not str(framework.adopt("kv_caches", kv_caches).dtype).endswith(sum_dtype(q)):
        raise TypeError(f"kv_caches: expected dtype {sum_dtype(q)}, got {kv_caches.dtype}")
    out = linear_attention_decode(q, k, v, kv_caches, slot_idx, slope=slope)
    return out.reshape(len(out), out.shape[2] * out.shape[3])
