"""FlashAttention-3's decoding step, beside a model of it that takes one sequence at a time."""

import pytest
import torch

from attnkit.compat import flash_attn_3
from attnkit.compat.flash_attn_3 import flash_attn_with_kvcache, get_scheduler_metadata
from attnkit.compat.flash_attn_3.flash_attn_interface import _flash_attn_forward
from checking import ExpectedForward
from compiling import compiled, fresh_compiler  # noqa: F401
from flash_attn_3_cases import FP64, NARROW, TARGETS, descaled, descales, meaning, part, to_fp8
from graphs import capture
from kvcache_steps import bits, turned
from targets import ONE_GPU, on

CAPACITY, PAGE = 24, 8
LENGTHS, PADDING, ROWS = [13, 0, 20], [4, 0, 19], [3, 0, 2]
TABLE = [[5, 14, -1], [-1, -1, -1], [0, 8, 3], [7, 2, 11]]
# How many queries and new keys the sequences have. A list means that they are packed.
TOKENS = {
    "batched": (3, 2),
    "no append": ([2, 0, 3], None),
    "paired": ([4, 1, 2], "the same"),
    "unpaired": ([4, 1, 2], [1, 3, 0]),
    "packed q": ([4, 1, 2], 2),
    "packed k": (2, [1, 3, 0]),
}


def places(step, b, slots):
    row = step["cache_batch_idx"][b] if "cache_batch_idx" in step else b
    if "page_table" in step:
        return step["page_table"][row, slots // PAGE], slots % PAGE
    return row, slots


def make_step(target, tokens="batched", layout="", *, pairs=0, qv=None, **options):
    """The arguments of a call. Every slot that it must not read holds NaN."""
    dim, (queries, new) = target.dim, TOKENS[tokens]
    pool = (16, PAGE) if "paged" in layout else (4, CAPACITY)
    both = target.randn(*pool, 2, 3 * dim).fill_(torch.nan)
    step = {"v_cache": both[..., : 2 * dim], "k_cache": both[..., 2 * dim :]}
    if qv != "in place":
        step = {name: x.clone() for name, x in step.items()}
    step["cache_seqlens"] = target.indices(LENGTHS)

    def add(counts, offsets, heads, **widths):
        rows = (3, counts) if isinstance(counts, int) else (sum(counts),)
        step.update({name: target.randn(*rows, heads, x) for name, x in widths.items() if x})
        step.update({} if isinstance(counts, int) else {offsets: target.offsets(counts)})

    add(queries, "cu_seqlens_q", 4, q=dim, qv=qv and 2 * dim)
    if new:
        add(queries if new == "the same" else new, "cu_seqlens_k_new", 2, k=dim, v=2 * dim)
    if new == "the same":
        step["cu_seqlens_k_new"] = step["cu_seqlens_q"]
    if pairs and new:
        # Sixteenths make each product exact, so 16-bit results round alike here and there.
        cos, sin = target.randint(-12, 13, 2, CAPACITY, pairs).to(target.dtype) / 16
        step |= {"rotary_cos": cos, "rotary_sin": sin}
    if "indexed" in layout:
        step["cache_batch_idx"] = target.indices(ROWS)
    if "paged" in layout:
        step["page_table"] = target.indices(TABLE)[slice(None) if "indexed" in layout else ROWS]
    if "padded" in layout:
        step["cache_leftpad"] = target.indices(PADDING)
    for b, length in enumerate(LENGTHS):
        slots = torch.arange(PADDING[b] if "padded" in layout else 0, length, device=target.device)
        for cache in (step["k_cache"], step["v_cache"]):
            cache[places(step, b, slots)] = target.randn(len(slots), *cache.shape[2:])
    return step | options


def check_step(step, run=flash_attn_with_kvcache):
    """Checks out, lse and every slot of the caches."""
    stored = step["k_cache"].dtype
    dtype = torch.bfloat16 if stored.itemsize == 1 else stored
    caches = [step[name].to(dtype, copy=True) for name in ("k_cache", "v_cache")]
    out, lse, *splits = run(**step, return_softmax_lse=True)
    assert (out.dtype, [x.numel() for x in splits]) == (dtype, [0, 0])
    advance = any(name in step for name in ("causal", "window_size", "attention_chunk"))

    for b, end in enumerate(step["cache_seqlens"].tolist()):

        def tokens(array, offsets="cu_seqlens_q", b=b):
            return part(array, step.get(offsets), b)

        def count_up(count):
            return torch.arange(count, device=out.device)

        position = step.get("rotary_seqlens", step["cache_seqlens"])[b]
        if "k" in step:
            k, v = (tokens(step[name], "cu_seqlens_k_new").to(dtype) for name in "kv")
            added = places(step, b, end + count_up(len(k)))
            caches[0][added] = turned(k, position + count_up(len(k)), step).to(stored).to(dtype)
            caches[1][added] = v
            end += len(k)
        seen = places(step, b, count_up(end)[step.get("cache_leftpad", [0] * 3)[b] :])
        q = tokens(step["q"]).to(dtype)
        q = descaled(step, "q", b, turned(q, position + count_up(len(q)) * advance, step))
        k, v = descaled(step, "k", b, caches[0][seen]), descaled(step, "v", b, caches[1][seen])
        if "qv" in step:
            q = torch.cat([q, descaled(step, "q", b, tokens(step["qv"]))], -1)
            k = torch.cat([k, v], -1)
        results = {"out": tokens(out)[None], "lse": tokens(lse.mT)[None]}
        ExpectedForward(q.to(dtype)[None], k[None], v[None], **meaning(step)).check(results)
    written = [step[name].to(dtype) for name in ("k_cache", "v_cache")]
    torch.testing.assert_close(written, caches, equal_nan=True)


@on(TARGETS)
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("layout", ["", "indexed padded", "paged", "paged indexed padded"])
def test_layouts(target, tokens, layout):
    check_step(make_step(target, tokens, layout, pairs=2, rotary_interleaved=False))
    check_step(make_step(target, tokens, layout, pairs=4, attention_chunk=5, max_seqlen_q=4))
    options = {"softmax_scale": 0.2, "softcap": 3.0, "window_size": (9, 1), "causal": True}
    positions = target.indices([2, 17, 0])
    check_step(make_step(target, tokens, layout, pairs=2, rotary_seqlens=positions, **options))


@on(NARROW)
@pytest.mark.parametrize("tokens", ["batched", "unpaired"])
@pytest.mark.parametrize("narrow", [("k_cache", "v_cache"), ("q", "k_cache", "v_cache")], ids=len)
def test_fp8_with_descales(target, tokens, narrow):
    step = make_step(target, tokens, "paged", pairs=4, causal=True, **descales(target, 3, 2))
    check_step(to_fp8(step, "k", "v", *narrow))


@on(TARGETS)
@pytest.mark.parametrize("tokens", ["batched", "paired", "no append"])
@pytest.mark.filterwarnings("error")
def test_qv_reads_the_halves_of_one_cache_in_place(target, tokens):
    options = {"pairs": 2, "causal": True, "attention_chunk": 7, **descales(target, 3, 2)}
    check_step(make_step(target, tokens, "paged padded", qv="in place", **options))


@on(TARGETS)
@pytest.mark.parametrize("layout", ["", "indexed", "paged"])
def test_qv_warns_as_it_copies_other_caches(target, layout):
    with pytest.warns(UserWarning, match="^qv: each call copies"):
        check_step(make_step(target, "batched", layout, qv="apart", window_size=(6, 0)))


@on(TARGETS)
@pytest.mark.parametrize(
    ("tokens", "qv"), [("batched", None), ("unpaired", None), ("no append", "in place")]
)
@pytest.mark.filterwarnings("error:qv")
def test_one_graph_serves_every_option(target, tokens, qv):
    options = {"pairs": 2, "attention_chunk": 7, "window_size": (5, 0), **descales(target, 3, 2)}
    step = make_step(target, tokens, "paged indexed padded", qv=qv, **options)
    check_step(step, compiled(flash_attn_with_kvcache, dynamic=True))


@on(ONE_GPU)
@pytest.mark.parametrize("tokens", ["batched", "unpaired"])
def test_a_cuda_graph_follows_its_indices(target, tokens):
    step = make_step(target, tokens, "paged indexed padded", pairs=8, attention_chunk=5)
    graph, results = capture(lambda: flash_attn_with_kvcache(**step, return_softmax_lse=True))
    step["cache_seqlens"] -= target.indices([2, 0, 1])

    def replay(**_):
        graph.replay()
        return results

    check_step(step, replay)


@on(ONE_GPU)
def test_a_failed_append_of_its_own_gives_nan_on_a_gpu(target):
    step = make_step(target, "packed k", "indexed", cache_batch_idx=target.indices([3, 3, 2]))
    out = flash_attn_with_kvcache(**step | {"cache_seqlens": target.indices([13, 13, 20])})
    assert out[:2].isnan().all()
    assert out[2].isfinite().all()


@on(TARGETS)
def test_the_forward_takes_a_step_under_its_own_names(target):
    step = make_step(target, "unpaired", "paged indexed padded", pairs=2, attention_chunk=5)
    step["rotary_seqlens"] = target.indices([2, 17, 0])
    names = {"k_cache": "k", "v_cache": "v", "k": "k_new", "v": "v_new"}
    names |= {"cache_seqlens": "seqused_k", "cache_batch_idx": "kv_batch_idx"}
    names |= {"cache_leftpad": "leftpad_k", "rotary_seqlens": "seqlens_rotary"}

    def forward(return_softmax_lse, **arguments):
        return _flash_attn_forward(**{names.get(name, name): x for name, x in arguments.items()})

    check_step(step, forward)
    check_step(make_step(target, "no append", "padded"), forward)
    with pytest.raises(NotImplementedError, match=r"^seqused_q: "):
        forward(True, **step, seqused_q=target.indices([1, 1, 1]))


@on(FP64)
def test_splits_and_metadata(target, monkeypatch):
    step = make_step(target, "paired")
    metadata = get_scheduler_metadata(3, 4, CAPACITY, 4, 2, target.dim, step["cache_seqlens"])
    check_step(step | {"scheduler_metadata": metadata, "pack_gqa": True, "sm_margin": 4})

    calls = []
    monkeypatch.setattr(
        flash_attn_3._kvcache, "attention_with_cache", lambda q, *_, **x: calls.append(x) or q
    )
    for num_splits in (0, 1):
        flash_attn_with_kvcache(**step, num_splits=num_splits)
    assert [x["batch_invariant"] for x in calls] == [False, True]
    assert calls[0]["k"] is step["k"], "tokens that pair up are appended by the same call"


@on(FP64)
@pytest.mark.parametrize("tokens", ["batched", "unpaired"])
def test_bad_calls_leave_the_cache_alone(target, tokens):
    step = make_step(target, tokens, "paged indexed", pairs=2, qv="in place", causal=True)
    before = [bits(step[name]) for name in ("k_cache", "v_cache")]
    for error, name, changes in [
        (ValueError, "cache_seqlens", {"cache_seqlens": [24, 0, 20]}),
        (ValueError, "cache_seqlens", {"cache_seqlens": None}),
        (ValueError, "rotary_seqlens", {"rotary_seqlens": [0, 0, 23]}),
        (ValueError, "rotary_seqlens", {"rotary_seqlens": [0, -1, 0]}),
        (ValueError, "cache_batch_idx", {"cache_batch_idx": [3, 0, 4]}),
        (ValueError, "page_table", {"cache_batch_idx": None}),
        (ValueError, "block_table", {"cache_batch_idx": [3, 1, 2]}),
        (ValueError, "cache_leftpad", {"cache_leftpad": [0, 25, 0]}),
        (ValueError, "k", {"k": None, "v": None}),
        (ValueError, "v", {"v": None}),
        (TypeError, "k", {"k": step["k"].float()}),
        (ValueError, "qv", {"qv": step["q"]}),
        (NotImplementedError, "qv", {"qv": step["qv"].clone().requires_grad_()}),
        (ValueError, "q_descale", {"q_descale": torch.ones(3, 4)}),
        (ValueError, "num_splits", {"num_splits": 0.5}),
    ]:
        with pytest.raises(error, match=f"^{name}: "):
            flash_attn_with_kvcache(**step | changes)
    assert all(map(torch.equal, before, (bits(step["k_cache"]), bits(step["v_cache"]))))
    with pytest.raises(ValueError, match=r"^max_seqlen_q: "):
        flash_attn_with_kvcache(**make_step(target, "paired", max_seqlen_q=3))
