"""Writing tokens to chosen slots: layouts, dtypes, bad values and CUDA graphs."""

import pytest
import torch

import attnkit
import layouts
from cache_cases import FP8, LAYOUTS, bits
from checking import ExpectedForward
from fences import fences
from graphs import busy_stream, capture
from targets import DTYPES, EACH_DEVICE, ONE_CPU, ONE_GPU, Target, on
from write_cases import WriteCase, check_write

DEVICES = "cpu", "cuda"
# Rows of whole runs of 8 elements, and rows of less and of more.
EVERY = [Target(x, dtype, dim) for x in DEVICES for dtype in DTYPES for dim in (3, 44, 128)]
NARROW = [Target(x, *kind) for x in DEVICES for kind in [("bf16", 128), ("fp16", 43), ("fp16", 24)]]
BF16 = [Target(x, "bf16", 64) for x in DEVICES]


@on(EVERY)
@pytest.mark.parametrize("kv_heads", [None, 1, 3])
def test_every_dtype_and_width(target, kv_heads):
    check_write(target, 101, kv_heads=kv_heads)


@on(BF16)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_the_caches(target, layout, fp8):
    check_write(target, 70, layout=layout, fp8=fp8, v_dim=48, index_dtype=torch.int32)
    check_write(target, 70, layout=layout, fp8=fp8, kv_heads=None)


@on(BF16)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_layouts_of_the_tokens_and_slots(target, layout, fp8):
    case = WriteCase(target, 70, fp8=fp8)
    for name in "kv":
        case.arguments[name] = layouts.LAYOUTS[layout](case.arguments[name][None])[0]
    case.arguments["slots"] = case.arguments["slots"].repeat_interleave(3)[::3]
    case.check()


@on(BF16)
def test_one_token_broadcast_to_many_slots(target):
    case = WriteCase(target, 20)
    case.arguments["k"] = case.arguments["k"][:1, :1].expand(20, 2, -1)
    case.check()


@on(BF16)
@pytest.mark.parametrize("page_size", [1, 7, 64, 1_000])
def test_page_sizes_and_every_slot(target, page_size):
    check_write(target, list(range(3 * page_size))[::-1], pages=3, page_size=page_size)


@on(BF16)
def test_more_runs_than_a_grid_has_threads(target):
    check_write(target, 12_000, pages=800, kv_heads=8)


@on(BF16)
def test_nan_and_infinity_keep_their_bits(target):
    case = WriteCase(target, 100)
    bits(case.arguments["k"]).random_(-(2**15), 2**15)
    case.check()


@on(BF16)
def test_nothing_to_do(target):
    check_write(target, [])
    check_write(target, [-1, -5])
    check_write(target, [-1], pages=0)
    check_write(target, [-1], page_size=0)


@on(NARROW)
@pytest.mark.parametrize("kind", ["none", "numbers", "lists", "tensors", "latent"])
def test_fp8(target, kind):
    by_head = torch.rand(2, device=target.device) / 10 + 0.002
    settings = {
        "none": {},
        "numbers": {"k_scale": 0.003, "v_scale": 2},
        "lists": {"k_scale": [0.02, 0.5], "v_scale": [0.25]},
        "tensors": {"k_scale": by_head, "v_scale": target.indices(0.03, target.dtype)},
        "latent": {"k_scale": by_head[:1], "kv_heads": None},
    }
    check_write(target, 101, fp8=True, **settings[kind])


@on([Target(x, dtype, 64) for x in DEVICES for dtype in ("bf16", "fp16")])
def test_fp8_rounds_every_value_as_an_append_does(target):
    case = WriteCase(target, list(range(512)), pages=1, page_size=512, fp8=True, v_scale=0.3)
    values = torch.arange(2**16, device=target.device).short().view(target.dtype).view(512, 2, 64)
    case.run(k=values, v=values)
    case.arguments |= dict.fromkeys("kv", values)
    appended, tokens = target.randn(2, 1, 512, 2, 64).to(FP8), values[None]
    attnkit.attention_with_cache(
        target.randn(1, 1, 2, 64), *appended, 0, k=tokens, v=tokens, v_scale=0.3
    )
    for name, by_append in zip("kv", appended, strict=True):
        for cache in case.arguments[f"{name}_cache"][0], by_append[0]:
            assert cache.float().isnan().equal(values.isnan())
            assert bits(cache)[~values.isnan()].equal(case.stored(name)[~values.isnan()])


@on(EACH_DEVICE)
def test_attention_reads_what_was_written_to_halves_of_rows(target):
    pool = torch.full((5, 2, 16, 2 * target.dim), torch.nan).to(target.device, target.dtype)
    caches, table = pool.transpose(1, 2).chunk(2, -1), target.indices([[3, 0, 4]])
    q, k, v = target.qkv(3, 40, batch=1, heads=4, kv_heads=2)
    keys = torch.arange(40, device=target.device)
    attnkit.write_cache(*caches, k[0], v[0], table[0, keys // 16] * 16 + keys % 16)
    out = attnkit.attention_with_cache(q, *caches, 40, block_table=table)
    ExpectedForward(q, k, v, causal=True).check({"out": out})


@on(ONE_GPU)
def test_slots_past_2_to_the_31(target):
    cache = torch.zeros(2**21 + 1, 2**10, 1, dtype=torch.int8, device="cuda")
    k = target.indices([[1.0], [2.0], [4.0]], target.dtype)
    slots = target.indices([2**31 + 1_023, 2**31 - 1, 2**32 + 5], torch.int64)
    attnkit.write_cache(cache.view(FP8), None, k, None, slots)
    assert cache.view(-1)[slots[:2]].view(FP8).float().tolist() == [1, 2]
    assert sum(int(part.count_nonzero()) for part in cache.chunk(64)) == 2


BAD_SLOTS = [
    ([5, 144, -1], "one of the cache's 144 slots, or a negative number, got 144 at index 1"),
    ([2**32 + 5, 7, 9], "one of the cache's 144 slots, .* at index 0"),
    ([9, -1, 2**63 - 1], "one of the cache's 144 slots, .* at index 2"),
    ([9, -1, -1, 3, 9], "each slot at most once, got 9 at indices 0 and 4"),
]


@on(EACH_DEVICE)
@pytest.mark.parametrize(("slots", "message"), BAD_SLOTS)
def test_bad_slots_raise_where_the_host_sees_them(target, monkeypatch, slots, message):
    case = WriteCase(target, slots)
    for check, given in ("0", slots), ("0", torch.tensor(slots)), ("1", case.arguments["slots"]):
        monkeypatch.setenv("ATTNKIT_CHECK", check)
        with pytest.raises(ValueError, match=f"^slots: expected {message}"):
            case.run(slots=given)
    case.assert_untouched()


@pytest.mark.sanitizer
@on([*ONE_GPU, Target("cuda", "fp16", 43)])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_a_gpu_skips_slots_that_do_not_exist(target, monkeypatch, fp8, index_dtype):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    limits = torch.iinfo(index_dtype)
    slots = [0, 144, 143, limits.max, limits.min, -1, 145, 17]
    scales = {"k_scale": [0.1, 0.2]} if fp8 else {}
    check_write(target, slots, fp8=fp8, index_dtype=index_dtype, **scales)


@on([*ONE_GPU, Target("cuda", "fp16", 43)])
@pytest.mark.parametrize("side", ["before", "after"])
def test_no_access_strays(target, monkeypatch, side):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = WriteCase(target, [143, 144, -1, 2**32 + 5, 0])
    with fences(side) as fenced:
        arguments = {name: fenced(x.contiguous()) for name, x in case.arguments.items()}
        attnkit.write_cache(**arguments)
        for name in "k_cache", "v_cache":
            bits(case.arguments[name]).copy_(bits(arguments[name]))
    case.assert_written()


@on(ONE_GPU)
def test_a_slot_named_twice_on_a_gpu_mixes_only_its_own_tokens(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = WriteCase(target, [20, 21, 20, 19, 20])
    case.run()
    expected = case.expected([1, 3])
    for name, cache in case.caches_in(expected).items():
        got = bits(case.arguments[name])[1, 4]
        assert (got == case.stored(name[0])[::2]).any(0).all()
        bits(cache)[1, 4] = got
    assert case.storage.equal(expected)


@on(BF16)
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("bad", [0.0, -0.1, float("inf"), float("nan")])
def test_a_bad_scale_writes_nothing(target, name, bad):
    case = WriteCase(target, 50, fp8=True)
    for given in bad, [0.1, bad]:
        with pytest.raises(ValueError, match=f"^{name}: expected (a )?positive number"):
            case.run(**{name: given})
    if target.on_gpu:
        case.run(**{name: target.indices([0.1, bad], torch.float32)})
    case.assert_untouched()


@on(ONE_CPU)
def test_bad_arguments_write_nothing(target):
    case = WriteCase(target, [3, 4, 5])
    k_cache, v_cache, k, v = (case.arguments[x] for x in ("k_cache", "v_cache", "k", "v"))
    latent = {"k_cache": k_cache[:, :, 0], "k": k[:, 0], "v_cache": None, "v": None}
    for error, message, changes in [
        (TypeError, "k_cache: expected a PyTorch tensor", {"k_cache": None}),
        (TypeError, "k: expected a PyTorch tensor", {"k": None}),
        (ValueError, "v: expected new tokens to go with v_cache", {"v": None}),
        (ValueError, "v_cache: expected a cache to go with v", {"v_cache": None}),
        (ValueError, "k_cache: expected 3 axes .* without v_cache", {"v": None, "v_cache": None}),
        (ValueError, "k: expected 2 axes", latent | {"k": k}),
        (ValueError, "k: expected width 64 like k_cache", latent | {"k": k[:, 0, :9]}),
        (ValueError, "v_scale: expected no scale without v_cache", latent | {"v_scale": 0.5}),
        (ValueError, "k: expected 3 axes", {"k": k[None]}),
        (ValueError, "k: expected head count 2 like k_cache", {"k": k[:, :1]}),
        (ValueError, "v: expected head dimension 64 like v_cache", {"v": v[..., :8]}),
        (ValueError, "v: expected token count 3 like k", {"v": v[:2]}),
        (ValueError, "v_cache: expected page count 9", {"v_cache": v_cache[:8]}),
        (ValueError, "v_cache: expected page size 16", {"v_cache": v_cache[:, :8]}),
        (ValueError, "v_cache: expected head count", {"v_cache": v_cache[:, :, :1], "v": v[:, :1]}),
        (TypeError, "k_cache: expected dtype float16 like k", {"k": k.half(), "v": v.half()}),
        (TypeError, "v: expected dtype float32 like k", {"v": v.half()}),
        (TypeError, "k_cache: .* needs 16-bit tokens", {"k_cache": k_cache.to(FP8)}),
        (ValueError, r"slots: expected shape \[tokens\] = \[3\]", {"slots": [3, 4]}),
        (ValueError, r"slots: expected shape \[tokens\] = \[3\]", {"slots": [[3, 4, 5]]}),
        (TypeError, "slots: expected dtype int32 or int64", {"slots": [3.0, 4.0, 5.0]}),
        (ValueError, "k_scale: expected no scale", {"k_scale": 0.5}),
        (ValueError, "k_cache: .* overlap itself", {"k_cache": k_cache[:1].expand_as(k_cache)}),
        (ValueError, "v_cache: .* overlaps k_cache", {"v_cache": k_cache}),
        (ValueError, "k: .* overlaps v_cache", {"k": v_cache[0, :3]}),
        (ValueError, "v: .* overlaps k_cache", {"v": k_cache[0, :3]}),
        (ValueError, "slots: .* overlaps k_cache", {"slots": bits(k_cache)[0, 0, 0, :3]}),
        (NotImplementedError, "v: requires a gradient", {"v": v.clone().requires_grad_()}),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            case.run(**changes)
    case.assert_untouched()


@on(ONE_GPU)
def test_arrays_on_another_device(target):
    case = WriteCase(target, 5)
    for name in "k", "v", "v_cache":
        with pytest.raises(ValueError, match=r"expected device (cpu|cuda:\d) like"):
            case.run(**{name: case.arguments[name].cpu()})
    case.assert_untouched()
    case.run(slots=case.arguments["slots"].tolist())
    case.assert_written()


@on(ONE_GPU)
def test_a_side_stream(target):
    case = WriteCase(target, 50)
    with busy_stream():
        case.arguments["k"].normal_()
        case.run()
    case.assert_written()


@on(ONE_GPU)
@pytest.mark.parametrize("fp8", [False, True])
def test_a_graph_replays_with_other_slots_and_tokens(target, fp8):
    scales = {"k_scale": target.indices([0.1, 0.2], torch.float32)} if fp8 else {}
    case = WriteCase(target, [-1] * 4, fp8=fp8, **scales)
    graph, _ = capture(case.run)
    for slots in [7, 100, -1, 8], [-1, 7, 143, 0]:
        case.before = case.storage.clone()
        case.arguments["slots"].copy_(target.indices(slots))
        case.arguments["v"].normal_()
        graph.replay()
        case.assert_written()
