"""Other libraries' decoding, in each form that might be their fastest.

Every sequence has one query and fills its cache. Changes of layout happen here, outside the timing.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.attention.peers import BACKENDS, flash_attention_3
from bench.cache.step import StepInputs
from bench.contest import Forms


def _layouts(inputs: StepInputs) -> dict[str, tuple[Tensor, Tensor]]:
    """The cache in both memory orders, each viewed as [batch, heads, seq, dim]."""
    k, v = inputs.k_cache.transpose(1, 2), inputs.v_cache.transpose(1, 2)
    return {"[B,S,H,D]": (k, v), "[B,H,S,D]": (k.contiguous(), v.contiguous())}


def sdpa(inputs: StepInputs, backend: SDPBackend | None = None) -> Forms:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])

    step = inputs.step
    queries = {"heads folded": inputs.q.view(step.batch, step.kv_heads, -1, step.dim)}
    # On a CPU, enable_gqa reads the cache once for each query head and is several times slower.
    if inputs.q.is_cuda:
        queries["enable_gqa"] = inputs.q.view(step.batch, step.heads, 1, step.dim)
    return Forms(
        (f"{grouping}, {layout}", partial(attend, q, k, v))
        for layout, (k, v) in _layouts(inputs).items()
        for grouping, q in queries.items()
    )


def fa3(inputs: StepInputs) -> Forms:
    function = flash_attention_3().flash_attn_with_kvcache
    forms = Forms()
    for layout, (k, v) in _layouts(inputs).items():
        attend = partial(function, inputs.q, k.transpose(1, 2), v.transpose(1, 2))
        forms[f"fixed length, {layout}"] = attend
        forms[f"cache_seqlens, {layout}"] = partial(attend, cache_seqlens=inputs.cache_lens)
    return forms


PEERS: dict[str, Callable[[StepInputs], Forms]] = {
    "sdpa": sdpa,
    "fa3": fa3,
    **{name: partial(sdpa, backend=backend) for name, backend in BACKENDS.items()},
}
