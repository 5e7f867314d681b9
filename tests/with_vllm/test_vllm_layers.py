"""vLLM's own layers, caches and metadata, with attnkit's backend beneath them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import config as configs
from vllm import forward_context
from vllm.model_executor.layers import attention as layers
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import create_fast_prefill_custom_backend

from attnkit.vllm.backend import AttnkitBackend
from checking import ExpectedForward, assert_zero
from graphs import capture
from targets import Target
from vllm_cases import (
    HEADS,
    KV_HEADS,
    LAYOUTS,
    MOST_REQUESTS,
    MOST_TOKENS,
    PAGE_SIZE,
    PAGES,
    SLOPES,
    STEPS,
    Requests,
)

ON_GPU = torch.cuda.is_available()
TARGET = Target("cuda" if ON_GPU else "cpu", "fp16", 64)  # vLLM's cache dtype with no model
SCALE = 0.2


def choose_as_on_hopper(backend, attn_selector_config, **_):
    needs = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
    assert backend.get_class().validate_configuration(**needs) == []
    return backend.get_path()


@pytest.fixture(autouse=True)
def config(monkeypatch):
    if not ON_GPU:  # vLLM's CUDA platform cannot be imported without a driver.
        monkeypatch.setattr(current_platform, "get_attn_backend_cls", choose_as_on_hopper)
    load_general_plugins()
    config = configs.VllmConfig(
        attention_config=configs.AttentionConfig(backend="ATTNKIT"),
        device_config=configs.DeviceConfig(TARGET.device),
    )
    config.cache_config.block_size = PAGE_SIZE
    with configs.set_current_vllm_config(config), set_default_torch_dtype(TARGET.dtype):
        yield config


class Model:
    """One of vLLM's attention layers, with a cache and a builder made as its runner makes them."""

    def __init__(self, kind=layers.Attention, layout="LBNHC", cache="auto", at=0, **settings):
        self.config, self.name = configs.get_current_vllm_config(), f"layers.{at}.attn"
        settings |= {
            "num_kv_heads": KV_HEADS,
            "cache_config": configs.CacheConfig(cache_dtype=cache),
        }
        self.layer = kind(HEADS, TARGET.dim, SCALE, prefix=self.name, **settings).to(TARGET.device)
        assert issubclass(self.layer.get_attn_backend(), AttnkitBackend)
        self.spec = caches.AttentionSpec(
            block_size=PAGE_SIZE,
            num_kv_heads=KV_HEADS,
            head_size=TARGET.dim,
            head_size_v=self.layer.head_size_v,
            dtype=self.layer.kv_cache_torch_dtype,
        )
        self.layer.bind_kv_cache(self._allocate(caches.KVCacheLayout[layout]))
        self.use(self.layer.get_attn_backend())

    def use(self, backend):
        device = torch.device(TARGET.device)
        self.builder = backend.get_builder_cls()(self.spec, [self.name], self.config, device)

    def _allocate(self, layout):
        size = 3 * PAGES * self.spec.page_size_bytes
        strides = caches.compute_layout_strides(self.spec, PAGES, 3, layout)
        placement = caches.KVCacheTensor(size, ["before", self.name, "after"], *strides[:2])
        raw = torch.empty(size, dtype=torch.int8, device=TARGET.device)
        return caches.create_kv_cache_views(raw, self.spec, PAGES, layout, placement)[1]

    def requests(self, **options):
        return Requests(TARGET, self.layer.kv_cache, scale=SCALE, **options)

    def call(self, q, k, v, metadata, slots):
        by_name = None if metadata is None else {self.name: metadata}
        slot_mapping = {self.name: slots}
        with forward_context.set_forward_context(by_name, self.config, slot_mapping=slot_mapping):
            return self.layer(q, k, v).unflatten(1, (HEADS, -1))

    def run(self, r, batch):
        return self.call(r.q, r.k, r.v, self.builder.build(0, batch), batch.slot_mapping)

    def check_steps(self, requests, causal=True):
        for step in STEPS:
            batch = describe(requests, *requests.schedule(step), causal=causal)
            requests.check(self.run(requests, batch), causal)


def describe(requests, tokens, count, **more):
    starts, lengths = requests.query_starts[: count + 1], requests.seq_lens[:count]
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts.cpu(),
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths.cpu(),
        num_reqs=count,
        num_actual_tokens=tokens,
        max_query_len=int(starts.diff().max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=requests.table[:count],
        slot_mapping=requests.slots[:tokens],
        **more,
    )


def test_every_layout_is_tested():
    assert set(LAYOUTS) == set(caches.KVCacheLayout.__members__)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, cache):
    model = Model(layout=layout, cache=cache)
    scales = model.layer._k_scale.fill_(0.125), model.layer._v_scale.fill_(2)
    model.check_steps(model.requests(scales=scales if cache == "fp8" else None))


def test_a_scale_for_each_head():
    model = Model(cache="fp8_e4m3")
    scales = torch.tensor([[0.5, 0.125], [2, 0.25]], dtype=torch.float32, device=TARGET.device)
    model.layer._k_scale, model.layer._v_scale = scales
    model.check_steps(model.requests(scales=tuple(scales)))


@pytest.mark.parametrize("causal", [True, False])
def test_window_softcap_alibi_and_sinks_that_are_loaded_later(causal):
    sinks = torch.nn.Parameter(TARGET.randn(HEADS), requires_grad=False)
    model = Model(
        per_layer_sliding_window=21, logits_soft_cap=2.0, alibi_slopes=list(SLOPES), sinks=sinks
    )
    sinks.normal_()
    requests = model.requests(window=21, softcap=2.0, alibi_slopes=SLOPES, sinks=sinks)
    model.check_steps(requests, causal)


def test_narrower_values_and_a_softcap_of_zero():
    model = Model(head_size_v=32, logits_soft_cap=0.0)
    model.check_steps(model.requests())


def test_metadata_built_once_follows_the_buffers(config):
    """As under a full CUDA graph, which this is on a GPU."""
    model = Model(per_layer_sliding_window=21)
    assert model.builder.get_cudagraph_support(config, model.spec) == AttentionCGSupport.ALWAYS
    r = model.requests(window=21)
    metadata = model.builder.build_for_cudagraph_capture(describe(r, MOST_TOKENS, MOST_REQUESTS))

    def run():
        model.builder.update_draft_decode_metadata(metadata)
        return model.call(r.q, r.k, r.v, metadata, r.slots)

    graph, out = capture(run) if ON_GPU else (None, None)
    for step in STEPS:
        tokens, _ = r.schedule(step)
        if graph:
            graph.replay()
        else:
            out = run()
        r.check(out)
        assert_zero(out[tokens:])


def test_measuring_memory_needs_no_cache():
    model = Model()
    r = model.requests()
    model.layer.bind_kv_cache(torch.tensor([]))
    assert_zero(model.call(r.q, r.k, r.v, None, r.slots))


@pytest.mark.parametrize("only_last_tokens", [False, True])
def test_a_layer_that_shares_anothers_keys(only_last_tokens):
    owner = Model()
    sharer = Model(at=1, kv_sharing_target_layer_name=owner.name)
    sharer.layer.bind_kv_cache(owner.layer.kv_cache)
    r = owner.requests()
    batch = describe(r, *r.schedule(STEPS[0]))
    owner.run(r, batch)
    r.k.fill_(torch.nan)
    if only_last_tokens:
        sharer.use(create_fast_prefill_custom_backend("Fast", AttnkitBackend))
        last = batch.query_start_loc[1:] - 1
        batch = batch.replace(
            logits_indices_padded=last, num_logits_indices=2, max_logits_per_req=1
        )
        r.q[:2], r.step = r.q[last], dict.fromkeys(r.step, 1)
    r.check(sharer.run(r, batch))


def test_attention_within_chunks(monkeypatch):
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", ON_GPU)
    model = Model(layers.ChunkedLocalAttention, attention_chunk_size=32)
    model.check_steps(model.requests(sees=lambda grid: grid.p // 32 == grid.j // 32))


@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder(window):
    model = Model(layers.EncoderOnlyAttention, per_layer_sliding_window=window)
    r = model.requests(window=window)
    r.check(model.run(r, describe(r, *r.schedule(STEPS[1]))), causal=False)
    assert_zero(r.cache.view(torch.uint8) != 0xFF)


def test_cross_attention_stores_the_encoders_keys_once():
    model = Model(layers.CrossAttention)
    r, encoded = model.requests(), {"a": 40, "b": 3}
    r.schedule(encoded)
    q, keys = TARGET.randn(8, HEADS, TARGET.dim), r.query_starts[:3].clone()
    lengths = {"encoder_seq_lens": keys.diff(), "encoder_seq_lens_cpu": np.array([40, 3])}
    for queries, decoded, k, v in [([2, 6], [2, 6], r.k, r.v), ([1, 1], [3, 7], None, None)]:
        r.query_starts[:3], r.seq_lens[:2] = TARGET.offsets(queries), TARGET.indices(decoded)
        tokens = sum(queries)
        metadata = model.builder.build(0, describe(r, tokens, 2, **lengths))
        out = model.call(q, k, v, metadata, None)
        options = {"cu_seqlens_q": r.query_starts[:3], "cu_seqlens_k": keys, "scale": SCALE}
        ExpectedForward(q[:tokens], r.k[:43], r.v[:43], **options).check({"out": out[:tokens]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"use_alibi_sqrt": True}, "use_alibi_sqrt"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
    ],
)
def test_settings_that_are_refused(settings, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        Model(attn_backend=AttnkitBackend, **settings)


def test_batch_invariance_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(NotImplementedError, match="VLLM_BATCH_INVARIANT"):
        Model(attn_backend=AttnkitBackend)


def test_context_parallelism_is_refused(monkeypatch):
    rank = "vllm.distributed.parallel_state.get_dcp_world_size_and_rank"
    monkeypatch.setattr(rank, lambda _: (2, 0))
    with pytest.raises(NotImplementedError, match="context parallelism"):
        Model()


def test_a_reference_window_is_refused():
    config = SimpleNamespace(model_config=SimpleNamespace(rswa_window=128))
    with pytest.raises(NotImplementedError, match="rswa_window"):
        AttnkitBackend.get_builder_cls()(None, [], config, torch.device("cpu"))


def test_steps_that_are_refused():
    model = Model()
    r = model.requests()
    batch = describe(r, *r.schedule(STEPS[0]))
    with pytest.raises(NotImplementedError, match="causal"):
        model.run(r, batch.replace(causal=torch.tensor([True, False])))
    with pytest.raises(NotImplementedError, match="mm_req_doc_ranges"):
        model.run(r, batch.replace(mm_req_doc_ranges={0: [], 1: [(0, 2)]}))
    r.check(model.run(r, batch.replace(mm_req_doc_ranges={0: [], 1: []})))

    arguments = model.layer, r.q, r.k, r.v, r.cache, model.builder.build(0, batch)
    for name in ("output_scale", "output_block_scale"):
        with pytest.raises(NotImplementedError, match="output_scale"):
            model.layer.impl.forward(*arguments, r.out, **{name: torch.ones(())})
    with pytest.raises(TypeError, match="out"):
        model.layer.impl.forward(*arguments, r.out.bfloat16())
