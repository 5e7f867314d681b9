"""FlashAttention-2's decoding step, beside a model of it that takes one sequence at a time."""

import pytest
import torch

import targets
from attnkit.compat import flash_attn
from attnkit.compat.flash_attn import flash_attn_with_kvcache
from checking import ExpectedForward
from graphs import capture
from kvcache_steps import bits, turned

FP64 = [targets.Target("cpu", "fp64", 12)]
TARGETS = FP64 + targets.ONE_GPU
CAPACITY, PAGE = 24, 8
LENGTHS, PADDING = [13, 0, 20], [4, 0, 19]
ROWS, TABLE = [4, 0, 2], [[7, 2, -1], [5, -1, -1], [0, 8, 3]]


def places(step, b, slots):
    """Indices of these slots of sequence `b` in the caches."""
    if "block_table" in step:
        return step["block_table"][b, slots // PAGE], slots % PAGE
    return step["cache_batch_idx"][b] if "cache_batch_idx" in step else b, slots


def make_step(target, layout="plain", *, q_len=3, new=3, pairs=0, padded=False, **options):
    """The arguments of a call. Every slot that it must not read holds NaN."""
    rows = {"plain": 3, "spare rows": 5, "indexed": 5, "paged": 9}[layout]
    caches = target.randn(2, rows, PAGE if layout == "paged" else CAPACITY, 2, target.dim)
    step = dict(zip(("k_cache", "v_cache"), caches.fill_(torch.nan), strict=True))
    step |= {"q": target.randn(3, q_len, 4, target.dim), "cache_seqlens": target.indices(LENGTHS)}
    if new:
        step |= dict(zip("kv", target.randn(2, 3, new, 2, target.dim), strict=True))
    if pairs:
        # Sixteenths make each product exact, so 16-bit results round alike here and there.
        cos, sin = target.randint(-12, 13, 2, CAPACITY, pairs).to(target.dtype) / 16
        step |= {"rotary_cos": cos, "rotary_sin": sin}
    if layout == "indexed":
        step["cache_batch_idx"] = target.indices(ROWS)
    if layout == "paged":
        step["block_table"] = target.indices(TABLE)
    if padded:
        step["cache_leftpad"] = target.indices(PADDING)
    for b, length in enumerate(LENGTHS):
        slots = torch.arange(PADDING[b] if padded else 0, length, device=target.device)
        for cache in caches:
            cache[places(step, b, slots)] = target.randn(len(slots), 2, target.dim)
    return step | options


def check_step(step, run=None):
    """Checks out, lse and every slot of the caches. `step` may give its lengths in any form."""
    q, caches = step["q"], [step[name].clone() for name in ("k_cache", "v_cache")]
    lengths = torch.as_tensor(step.get("cache_seqlens", CAPACITY)).expand(3).tolist()
    out, lse = run() if run else flash_attn_with_kvcache(**step, return_softmax_lse=True)
    assert lse.is_contiguous()

    left, right = (99 if bound < 0 else bound for bound in step.get("window_size", (-1, -1)))
    right = 0 if step.get("causal") else right
    for b, length in enumerate(lengths):
        end = length
        if "k" in step:
            end += step["k"].shape[1]
            added = torch.arange(length, end, device=q.device)
            caches[0][places(step, b, added)] = turned(step["k"][b], added, step)
            caches[1][places(step, b, added)] = step["v"][b]
        first = int(step["cache_leftpad"][b]) if "cache_leftpad" in step else 0
        slots = torch.arange(first, end, device=q.device)
        positions = length + torch.arange(q.shape[1], device=q.device) * (min(left, right) < 99)
        ExpectedForward(
            turned(q[b], positions, step)[None],
            *(cache[places(step, b, slots)][None] for cache in caches),
            sees=lambda at: (at.j >= at.p - left) & (at.j <= at.p + right),
            scale=step.get("softmax_scale"),
            softcap=step.get("softcap"),
            alibi_slopes=step["alibi_slopes"][b] if "alibi_slopes" in step else None,
        ).check({"out": out[b, None], "lse": lse[b, None].mT})
    written = [step["k_cache"], step["v_cache"]]
    torch.testing.assert_close(written, caches, equal_nan=True)


@targets.on([targets.Target("cpu", "bf16", 64), *TARGETS])
@pytest.mark.parametrize("layout", ["plain", "spare rows", "indexed", "paged"])
@pytest.mark.parametrize("padded", [False, True])
def test_layouts(target, layout, padded):
    check_step(make_step(target, layout, padded=padded, new=0, q_len=1))
    options = {"softmax_scale": 0.2, "softcap": 3.0, "window_size": (9, 1), "causal": True}
    slopes = torch.rand(3, 4, device=target.device)
    check_step(make_step(target, layout, padded=padded, pairs=4, alibi_slopes=slopes, **options))


@targets.on(TARGETS)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (5, -1)}, {"window_size": (-1, 1)}],
    ids=str,
)
def test_rotary(target, interleaved, options):
    for pairs, q_len, new in [(target.dim // 2, 1, 1), (2, 4, 2), (3, 2, 4)]:
        sizes = {"pairs": pairs, "q_len": q_len, "new": new}
        step = make_step(target, **sizes, rotary_interleaved=interleaved, **options)
        before = [step[name].clone() for name in ("q", "k", "cache_seqlens")]
        check_step(step)
        assert all(map(torch.equal, before, (step["q"], step["k"], step["cache_seqlens"])))


@targets.on(TARGETS)
@pytest.mark.parametrize("layout", ["plain", "indexed", "paged"])
def test_one_length_or_none(target, layout):
    step = make_step(target, layout, pairs=2, cache_seqlens=17, causal=True)
    for name in ("k_cache", "v_cache"):
        step[name].normal_()
    if layout == "paged":
        step["block_table"] = torch.randperm(9, device=target.device).view(3, 3)
    check_step(step)
    absent = ("k", "v", "rotary_cos", "rotary_sin", "cache_seqlens")
    check_step({name: x for name, x in step.items() if name not in absent})


@targets.on(FP64)
def test_causal_of_none_is_false(target):
    check_step(make_step(target, causal=None))


@targets.on(FP64)
def test_lists_and_a_lone_result(target):
    step = make_step(target, "indexed", padded=True, pairs=2)
    out, _ = flash_attn_with_kvcache(**step, return_softmax_lse=True)
    lists = {"cache_seqlens": LENGTHS, "cache_batch_idx": ROWS, "cache_leftpad": PADDING}
    assert torch.equal(flash_attn_with_kvcache(**step | lists), out)


@targets.on(TARGETS)
@pytest.mark.parametrize("num_splits", [1, 4])
def test_fixed_splits_ignore_the_batch(target, num_splits):
    q, k, v = target.qkv(1, 3000, batch=5, heads=2, kv_heads=1)
    together, alone = (
        flash_attn_with_kvcache(q[:count], k, v, num_splits=num_splits) for count in (5, 1)
    )
    assert torch.equal(together[:1], alone)
    ExpectedForward(q, k, v).check({"out": together})


@targets.on(FP64)
@pytest.mark.parametrize("layout", ["spare rows", "indexed", "paged"])
def test_the_kernel_gets_the_callers_caches(target, layout, monkeypatch):
    step = make_step(target, layout, padded=True, pairs=2)
    monkeypatch.setattr(flash_attn._kvcache, "attention_with_cache", lambda *arrays, **_: arrays)
    _, k_cache, v_cache, _ = flash_attn_with_kvcache(**step)
    assert k_cache.data_ptr() == step["k_cache"].data_ptr()
    assert v_cache.data_ptr() == step["v_cache"].data_ptr()


@targets.on(targets.ONE_GPU)
@pytest.mark.parametrize("layout", ["indexed", "paged"])
def test_a_cuda_graph_follows_its_indices(target, layout):
    step = make_step(target, layout, padded=True, pairs=8, causal=True)
    graph, results = capture(lambda: flash_attn_with_kvcache(**step, return_softmax_lse=True))
    step["cache_seqlens"] += target.indices([-1, 1, 1])
    step["cache_leftpad"] += 1

    def replay():
        graph.replay()
        return results

    check_step(step, replay)


def bad_values(target):
    """Changes that spoil the last sequence alone, by the argument that is blamed."""
    short = dict(zip(("rotary_cos", "rotary_sin"), target.randn(2, 22, 2), strict=True))
    return [
        ("cache_seqlens", {"cache_seqlens": target.indices([13, 0, 22])}),
        ("cache_seqlens", {"cache_seqlens": target.indices([13, 0, -1])}),
        ("cache_seqlens", short),
        ("cache_seqlens", {"q": target.randn(3, 5, 4, target.dim), "causal": True}),
        ("cache_batch_idx", {"cache_batch_idx": target.indices([4, 0, 5])}),
        ("cache_batch_idx", {"cache_batch_idx": target.indices([4, 0, -1])}),
        ("cache_leftpad", {"cache_leftpad": target.indices([4, 0, -1])}),
        ("cache_leftpad", {"cache_leftpad": target.indices([4, 0, 25])}),
    ]


def check_refused(step, error, message):
    caches = step["k_cache"], step["v_cache"]
    before = [bits(cache).clone() for cache in caches]
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**step)
    assert all(map(torch.equal, before, map(bits, caches)))


@targets.on(FP64)
@pytest.mark.parametrize("readable", [True, False])
def test_bad_values_raise_on_the_cpu(target, readable, monkeypatch):
    # As on a GPU or in a trace, the kernel itself must then be given something that it refuses.
    if not readable:
        monkeypatch.setattr(flash_attn._kvcache, "is_readable", lambda _: False)
    for name, changes in bad_values(target):
        step = make_step(target, "indexed", padded=True, pairs=2) | changes
        check_refused(step, ValueError, f"^{name if readable else '(cache_lens|block_table)'}: ")


@targets.on(targets.ONE_GPU)
def test_bad_values_fail_their_sequence_on_a_gpu(target):
    for _, changes in bad_values(target):
        step = make_step(target, "indexed", padded=True, pairs=2) | changes
        before = bits(step["k_cache"][1:4]).clone()
        out = flash_attn_with_kvcache(**step)
        assert out[2].isnan().all()
        assert out[:2].isfinite().all()
        assert torch.equal(bits(step["k_cache"][1:4]), before)


@targets.on(FP64)
def test_bad_calls_leave_the_cache_alone(target):
    step = make_step(target, "indexed", padded=True, pairs=2)
    wide = target.randn(CAPACITY, 7)
    for error, name, changes in [
        (ValueError, "q", {"q": step["q"][0]}),
        (NotImplementedError, "q", {"q": step["q"].clone().requires_grad_()}),
        (ValueError, "v_cache", {"v_cache": step["v_cache"][:4]}),
        (ValueError, "k", {"k": step["k"][:1]}),
        (ValueError, "k", {"k": None, "v": None}),
        (ValueError, "v", {"v": None}),
        (TypeError, "v", {"v": step["v"].float()}),
        (ValueError, "rotary_cos and rotary_sin", {"rotary_sin": None}),
        (ValueError, "rotary_sin", {"rotary_sin": step["rotary_sin"][:, :1]}),
        (TypeError, "rotary_cos", {"rotary_cos": step["rotary_cos"].int()}),
        (ValueError, "rotary_cos", {"rotary_cos": wide, "rotary_sin": wide}),
        (ValueError, "cache_seqlens", {"cache_seqlens": None}),
        (ValueError, "cache_seqlens", {"cache_seqlens": 22}),
        (TypeError, "cache_seqlens", {"cache_seqlens": 2.0}),
        (ValueError, "cache_seqlens", {"cache_seqlens": [1, 2]}),
        (ValueError, "cache_batch_idx", {"block_table": target.indices(TABLE)}),
        (TypeError, "cache_leftpad", {"cache_leftpad": target.randn(3)}),
        (ValueError, "alibi_slopes", {"alibi_slopes": target.randn(3)}),
        (ValueError, "num_splits", {"num_splits": -1}),
    ]:
        check_refused(step | changes, error, f"^{name}: ")
