"""FlashMLA's functions, beside the fp64 reference on rows that the tests gather themselves."""

import pytest
import torch

import attnkit
from attnkit.compat.flash_mla import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from checking import ExpectedForward
from compiling import compiled, fresh_compiler  # noqa: F401
from graphs import capture
from reference import reference_attention, reference_scores
from targets import Target, on

FP64, CPU, GPU = Target("cpu", "fp64", 576), Target("cpu", "bf16", 576), Target("cuda", "bf16", 576)
BF16 = [CPU, GPU]
TARGETS = [FP64, *BF16]
BATCH, HEADS, RANK, COUNT = 3, 16, 512, 70


class Pool:
    """A cache, and the keys that its slots stand for. `gap` rows lie between its pages."""

    def __init__(self, target, pages=5, page_size=64, kv_heads=1, fp8=False, gap=0):
        shape = pages, page_size + gap, kv_heads
        keys = stored = target.randn(*shape, target.dim)
        if fp8:
            latents = (8 * keys[..., :RANK]).to(torch.float8_e4m3fn)
            scales = 2.0 ** target.randint(-4, -1, *shape, 4)
            parts = latents, scales, keys[..., RANK:].contiguous()
            stored = torch.cat([part.view(torch.uint8) for part in parts], -1)
            widened = latents.float() * scales.repeat_interleave(128, -1)
            keys = torch.cat([widened.to(keys.dtype), keys[..., RANK:]], -1)
        self.cache, self.keys = stored[:, :page_size], keys[:, :page_size].flatten(0, 1).clone()

    def poison_all_but(self, used):
        unused = torch.ones(len(self.keys), dtype=torch.bool, device=used.device)
        unused[used] = False
        nan = 0xFF if self.cache.itemsize == 1 else torch.nan
        self.cache[unused.view(self.cache.shape[:2])] = nan


def random_slots(target, *rows, slots):
    """Distinct ones among some that are out of range. The first row has none."""
    drawn = torch.rand(*rows, slots, device=target.device).argsort()[..., :COUNT].int()
    drawn[..., 3], drawn[..., 5], drawn[..., 8] = -1, slots, 2**31 - 1
    drawn[0, 0] = -1
    return drawn


def marked(indices, slots, lengths=None):
    hits = indices[..., None] == torch.arange(slots, device=indices.device)
    for at, length in enumerate([] if lengths is None else lengths.tolist()):
        hits[at, :, length:] = False
    return hits.any(-2)


def random_sinks(target):
    sinks = 4 + target.randn(HEADS, dtype=torch.float32)
    sinks[:2] = torch.tensor([-torch.inf, 1e4])
    return sinks


def infinite(sinks):
    return None if sinks is None else sinks.masked_fill(sinks == 1e4, torch.inf)


def check(out, lse, q, keys, sees, sinks=None, **options):
    """`lse` is `[B, Sq, H]`, and `sees` `[B, heads, Sq, Sk]`."""
    assert out.dtype == q.dtype
    assert out.is_contiguous()
    assert not (lse == -torch.inf).any()
    arrays, options = (q, keys, keys[..., :RANK]), options | {"sees": lambda _: sees}
    ExpectedForward(*arrays, **options).check({"lse": lse.where(lse != torch.inf, -torch.inf)})
    ExpectedForward(*arrays, **options, sinks=sinks).check({"out": out})


def sparse_step(q, cache, indices, **options):
    meta, _ = get_mla_metadata()
    return flash_mla_with_kvcache(q, cache, None, None, RANK, meta, indices=indices, **options)


def check_dense(target, pool, q_len, causal, **options):
    q, lengths = target.randn(BATCH, q_len, HEADS, target.dim), target.indices([100, 0, 1])
    table = target.indices([[3, 1], [-1, -1], [4, 2**30]])
    offsets = torch.arange(128, device=target.device)
    slots = table[:, offsets // 64].clamp(0, 4) * 64 + offsets % 64
    is_written = offsets < lengths[:, None]
    pool.poison_all_but(slots[is_written])
    # As the first releases are called.
    schedule = get_mla_metadata(lengths, q_len * HEADS, 1)
    out, lse = flash_mla_with_kvcache(
        q, pool.cache, table, lengths, RANK, *schedule, causal=causal, **options
    )
    assert lse.is_contiguous()
    later = torch.arange(q_len - 1, -1, -1, device=target.device)[:, None] * causal
    sees = offsets < lengths[:, None, None, None] - later
    check(out, lse.mT, q, pool.keys[slots], sees, scale=options.get("softmax_scale"))


@on([*TARGETS, Target("cuda", "fp16", 576), Target("cuda", "bf16", 512)])
@pytest.mark.parametrize(("q_len", "causal"), [(1, False), (2, False), (3, True)])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_dense_decoding(target, q_len, causal, kv_heads):
    scale = 0.03 if causal else None
    check_dense(target, Pool(target, kv_heads=kv_heads), q_len, causal, softmax_scale=scale)


@on(BF16)
def test_dense_decoding_from_fp8_rows(target):
    check_dense(target, Pool(target, fp8=True), 2, True, is_fp8_kvcache=True)


@on(BF16)
@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn, torch.uint8, torch.int8])
def test_sparse_decoding_reads_the_pool_in_place(target, dtype, gap, monkeypatch):
    pool = Pool(target, fp8=dtype is not None, gap=gap)
    q, indices = target.randn(BATCH, 2, HEADS, 576), random_slots(target, BATCH, 2, slots=320)
    sees = marked(indices, 320)
    pool.poison_all_but(sees.flatten(0, 1).any(0))
    addresses, decode = [], attnkit.mla_decode

    def watched(q, cache, *args, **options):
        addresses.append(cache.data_ptr())
        return decode(q, cache, *args, **options)

    monkeypatch.setattr(attnkit, "mla_decode", watched)
    cache = pool.cache.view(dtype or target.dtype)
    out, lse = sparse_step(q, cache, indices, is_fp8_kvcache=dtype is not None)
    assert addresses == [cache.data_ptr()]
    assert lse.mT.is_contiguous()
    check(out, lse.mT, q, pool.keys.expand(BATCH, -1, -1, -1), sees[:, None])


@on(TARGETS)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_a_second_pool_lengths_and_sinks(target, with_sinks):
    fp8 = target.dtype == torch.bfloat16
    pools = Pool(target, fp8=fp8), Pool(target, pages=50, page_size=2, fp8=fp8, gap=1)
    first, second = (random_slots(target, BATCH, 2, slots=len(x.keys)) for x in pools)
    lengths = target.indices([COUNT, 0, 20]), target.indices([9, 33, 0])
    q, sinks = target.randn(BATCH, 2, HEADS, 576), random_sinks(target) if with_sinks else None
    out, lse = flash_mla_with_kvcache(
        *(q, pools[0].cache, None, None, RANK, FlashMLASchedMeta(), None, 0.05, False, fp8),
        *(first, infinite(sinks), pools[1].cache, second, *lengths),
    )
    sees = torch.cat([marked(first, 320, lengths[0]), marked(second, 100, lengths[1])], -1)
    keys = torch.cat([x.keys for x in pools]).expand(BATCH, -1, -1, -1)
    check(out, lse.mT, q, keys, sees[:, None], sinks, scale=0.05)


@on([*TARGETS, Target("cuda", "bf16", 512)])
@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("with_options", [False, True])
def test_sparse_prefill(target, kv_heads, with_options):
    q, kv = target.randn(9, HEADS, target.dim), target.randn(200, kv_heads, target.dim)
    indices = random_slots(target, 9, kv_heads, slots=200)
    sinks = random_sinks(target) if with_options else None
    lengths = target.randint(0, COUNT + 1, 9) if with_options else None
    sees = marked(indices, 200, lengths)
    given = kv.masked_fill(~sees.any(0).T[..., None], torch.nan)
    out, top, lse = flash_mla_sparse_fwd(q, given, indices, 0.05, RANK, infinite(sinks), lengths)
    assert top.is_contiguous()
    assert lse.is_contiguous()
    sees = sees.transpose(0, 1).repeat_interleave(HEADS // kv_heads, 0)[None]
    check(out[None], lse[None], q[None], kv[None], sees, sinks, scale=0.05)
    scores = reference_scores(q[None].double(), kv[None].double(), sees=lambda _: sees, scale=0.05)
    torch.testing.assert_close(top.double(), scores[0].amax(-1).T, atol=1e-4, rtol=1e-4)


@on([FP64])
def test_sparse_prefill_has_gradients(target):
    leaves = target.randn(4, HEADS, 576), target.randn(90, 1, 576), target.randn(HEADS)
    q, kv, sinks = (x.requires_grad_() for x in leaves)
    indices, d_out = random_slots(target, 4, 1, slots=90), target.randn(4, HEADS, RANK)
    out = flash_mla_sparse_fwd(q, kv, indices, 0.05, attn_sink=sinks)[0]
    options = {"sees": lambda _: marked(indices, 90)[:, 0], "scale": 0.05, "sinks": sinks}
    expected = reference_attention(q[None], kv[None], kv[None, ..., :RANK], **options)[0][0]
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, d_out) for x in (out, expected)))


@on(BF16)
def test_a_repeated_index_counts_once(target):
    q, cache = target.randn(1, 1, HEADS, 576), Pool(target).cache
    once, twice = (sparse_step(q, cache, target.indices([[[7, 90, x]]])) for x in (-1, 7))
    torch.testing.assert_close(once, twice)


def full_step(target):
    pool, q = Pool(target, fp8=True, gap=1), target.randn(BATCH, 2, HEADS, 576)
    indices, lengths = random_slots(target, BATCH, 2, slots=320), target.indices([9, 0, COUNT])
    options = {"is_fp8_kvcache": True, "attn_sink": random_sinks(target), "topk_length": lengths}
    options |= {"extra_k_cache": Pool(target, fp8=True).cache, "extra_indices_in_kvcache": indices}

    def step():
        prefill = flash_mla_sparse_fwd(q[:, 0], pool.keys, indices[:, :1], 0.05)
        return *sparse_step(q, pool.cache, indices, **options), *prefill

    return step, indices


@on(BF16)
def test_compiled_code_gives_the_same(target):
    step, _ = full_step(target)
    torch.testing.assert_close(compiled(step)(), step())


@on([GPU])
def test_a_captured_step_reads_new_indices(target):
    step, indices = full_step(target)
    graph, results = capture(step)
    indices.copy_(random_slots(target, BATCH, 2, slots=320))
    graph.replay()
    torch.testing.assert_close(results, step())


SLOTS, LENGTHS = torch.zeros(2, 1, 4, dtype=torch.int32), torch.ones(2, dtype=torch.int32)
BYTES = torch.zeros(2, 64, 1, 584, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "changes", "error"),
    [
        ("block_table", {"block_table": None}, TypeError),
        ("cache_seqlens", {"cache_seqlens": LENGTHS[:1]}, ValueError),
        ("head_dim_v", {"head_dim_v": 577}, ValueError),
        ("k_cache", {"is_fp8_kvcache": True}, TypeError),
        ("k_cache", {"k_cache": BYTES}, TypeError),
        ("k_cache", {"k_cache": BYTES, "is_fp8_kvcache": True}, NotImplementedError),
        ("k_cache", {"k_cache": torch.zeros(2, 64, 2, 576), "indices": SLOTS}, ValueError),
        ("causal", {"causal": True, "indices": SLOTS}, ValueError),
        ("indices", {"indices": SLOTS[0]}, ValueError),
        ("indices", {"indices": SLOTS.float()}, TypeError),
        ("attn_sink", {"attn_sink": torch.zeros(3)}, ValueError),
        ("topk_length", {"topk_length": LENGTHS}, ValueError),
        ("topk_length", {"topk_length": LENGTHS[:1], "indices": SLOTS}, ValueError),
        ("extra_k_cache", {"extra_k_cache": BYTES}, ValueError),
        ("extra_topk_length", {"extra_topk_length": LENGTHS, "indices": SLOTS}, ValueError),
        ("extra_indices", {"extra_indices_in_kvcache": SLOTS, "indices": SLOTS}, ValueError),
        ("extra_ind", {"extra_k_cache": torch.zeros(2, 64, 1, 576), "indices": SLOTS}, TypeError),
    ],
)
def test_bad_arguments_are_named(name, changes, error):
    arguments = {"q": torch.zeros(2, 1, 2, 576), "k_cache": torch.zeros(2, 64, 1, 576)}
    arguments |= {"block_table": SLOTS[:, 0], "cache_seqlens": LENGTHS, "head_dim_v": RANK}
    with pytest.raises(error, match=f"^{name}"):
        flash_mla_with_kvcache(**arguments | changes, tile_scheduler_metadata=FlashMLASchedMeta())
