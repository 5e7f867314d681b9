"""Other libraries' steps over a cache, in each form that might be their fastest.

Changes of layout happen here, outside the timing.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.attention.peers import BACKENDS, flash_attention_3, flash_attention_4
from bench.cache.step import Step, StepInputs
from bench.contest import Forms


def _layouts(inputs: StepInputs) -> dict[str, tuple[Tensor, Tensor]]:
    """The cache in both memory orders, each viewed as [batch or pages, heads, seq, dim]."""
    k, v = inputs.k_cache.transpose(1, 2), inputs.v_cache.transpose(1, 2)
    return {"[B,S,H,D]": (k, v), "[B,H,S,D]": (k.contiguous(), v.contiguous())}


def _is_rectangular(step: Step) -> bool:
    """Whether the arrays' shapes alone say which keys and queries each sequence has."""
    return not step.page_size and len(set(step.lengths)) == len(set(step.queries)) == 1


def _causal_bias(inputs: StepInputs, backend: SDPBackend | None) -> Tensor:
    """SDPA's `is_causal` would align the queries with the first keys, not the last."""
    queries, length = inputs.step.queries[0], inputs.step.lengths[0]
    if backend == SDPBackend.FLASH_ATTENTION:
        from torch.nn.attention.bias import causal_lower_right  # It imports the compiler.

        return causal_lower_right(queries, length)
    return inputs.q.new_full((queries, length), -torch.inf).triu(length - queries + 1)


def sdpa(inputs: StepInputs, backend: SDPBackend | None = None) -> Forms:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.shape[1] != k.shape[1])

    def attend_chunk(k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attend(inputs.q.transpose(1, 2), k, v, bias).transpose(1, 2)

    step = inputs.step
    if not _is_rectangular(step) or step.window:
        raise NotImplementedError("SDPA is not given pages, uneven sequences or a window")
    if step.queries[0] > 1:
        bias = _causal_bias(inputs, backend)
        layouts = _layouts(inputs).items()
        return Forms((layout, partial(attend_chunk, k, v, bias)) for layout, (k, v) in layouts)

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
    library, step, table = flash_attention_3(), inputs.step, inputs.block_table
    if step.fp8 or step.first:
        raise NotImplementedError("FlashAttention-3 is not given an fp8 cache or first tokens")
    # The call and its schedule must agree on these. Zero splits leaves the choice to the library.
    shared = {
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "max_seqlen_q": max(step.queries),
        "causal": True,
        "window_size": (step.window - 1, 0) if step.window else (-1, -1),
        "num_splits": 0,
    }

    @cache  # Made by the first call, which is neither captured nor timed.
    def schedule() -> object:
        return library.get_scheduler_metadata(
            batch_size=step.batch,
            max_seqlen_k=inputs.k_cache.shape[1] * (1 if table is None else table.shape[1]),
            num_heads_q=step.heads,
            num_heads_kv=step.kv_heads,
            headdim=step.dim,
            cache_seqlens=inputs.cache_lens,
            qkv_dtype=inputs.q.dtype,
            page_size=step.page_size,
            **shared,
        )

    def scheduled(attend: Callable[..., Tensor]) -> Tensor:
        return attend(scheduler_metadata=schedule())

    function = partial(library.flash_attn_with_kvcache, inputs.q, page_table=table, **shared)
    forms = Forms()
    for layout, (k, v) in _layouts(inputs).items():
        attend = partial(function, k.transpose(1, 2), v.transpose(1, 2))
        if _is_rectangular(step):
            forms[f"fixed length, {layout}"] = attend
        attend = partial(attend, cache_seqlens=inputs.cache_lens)
        forms[f"cache_seqlens, {layout}"] = attend
        forms[f"schedule made beforehand, {layout}"] = partial(scheduled, attend)
    return forms


def fa4(inputs: StepInputs) -> Forms:
    step = inputs.step
    if step.fp8 or step.window:
        raise NotImplementedError("FlashAttention-4 is not given an fp8 cache or a window")
    attend = partial(
        flash_attention_4().flash_attn_varlen_func,
        *(inputs.q.flatten(0, -3), inputs.k_cache, inputs.v_cache),
        cu_seqlens_q=inputs.cache_lens.new_tensor(step.offsets),
        seqused_k=inputs.cache_lens,
        max_seqlen_q=max(step.queries),
        max_seqlen_k=max(step.lengths),
        page_table=inputs.block_table,
        causal=True,
        num_splits=0,  # The library chooses.
    )
    return Forms({"packed queries": lambda: attend()[0]})


PEERS: dict[str, Callable[[StepInputs], Forms]] = {
    "sdpa": sdpa,
    "fa3": fa3,
    "fa4": fa4,
    **{name: partial(sdpa, backend=backend) for name, backend in BACKENDS.items()},
}
