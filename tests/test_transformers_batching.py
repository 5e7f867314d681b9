"""transformers' continuous batching on attnkit, against eager attention on each prompt alone."""

import copy
import gc

import pytest
import torch

import attnkit
from checking import ExpectedForward, assert_zero
from compiling import fresh_compiler  # noqa: F401
from graphs import capture
from targets import EACH_DEVICE, Target, on
from transformers_cases import CPU, VOCABULARY, attend, small_config, small_model, transformers

from attnkit.transformers import _batching  # isort: skip
from attnkit.transformers._paged import UNWRITTEN  # isort: skip

needs_engine = pytest.mark.skipif(
    not _batching.has_known_protocol(), reason="needs the continuous batching of transformers 5.27"
)
FP32 = [CPU, Target("cuda", "fp32", 16)]
NEW_TOKENS = 7
# Fewer tokens than the longest prompt has, so that chunks share steps with single tokens.
SMALL = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 12}


@pytest.fixture(autouse=True)
def quick_shutdown(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture
def calls(monkeypatch):
    """The options of each packed call, by function."""
    seen = {"attention": [], "attention_with_cache": []}

    def watch(name):
        function = getattr(attnkit, name)

        def watched(*arrays, **options):
            if "cu_seqlens_q" in options:
                seen[name].append(options | {"cu_seqlens_q": options["cu_seqlens_q"].clone()})
            return function(*arrays, **options)

        monkeypatch.setattr(attnkit, name, watched)

    for name in seen:
        watch(name)
    return seen


def random_prompts():
    """The last shares whole pages with the first."""
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (19, 3, 1, 9, 6)]
    return [*prompts, prompts[0][:13] + prompts[1]]


def generate_batch(model, prompts, **settings):
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**SMALL | settings)
    return list(model.generate_batch(prompts, generation, batching).values())


@torch.no_grad()
def assert_as_eager(model, prompts, results, tie=1e-4):
    """Each token is the one that eager attention picks, unless two are within rounding."""
    assert [result.error for result in results] == [None] * len(prompts)
    eager = copy.deepcopy(model).float()
    eager.set_attn_implementation("eager")
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.generated_tokens) == NEW_TOKENS
        text = torch.tensor(prompt + result.generated_tokens, device=model.device)
        logits = eager(text[None, :-1]).logits[0, -NEW_TOKENS:]
        chosen = logits.gather(1, text[-NEW_TOKENS:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() <= tie


def other_model(model_type, **settings):
    attnkit.transformers.register()
    sizes = small_config("llama").to_diff_dict()
    sizes = {name: sizes[name] for name in sizes if name not in ("model_type", "rope_parameters")}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="attnkit", experts_implementation="eager"
    ).eval()


@needs_engine
@on(FP32)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_tokens_are_eagers(family, target, calls):
    model, prompts = small_model(family, target), random_prompts()
    # Eager experts wait for the GPU, so no graph can hold them.
    results = generate_batch(model, prompts, use_cuda_graph=False if family == "gpt_oss" else None)
    assert model.config._attn_implementation == "attnkit"
    assert_as_eager(model, prompts, results)
    # The engine has a block table only where every layer keeps all its keys and values.
    assert bool(calls["attention_with_cache"]) == (family == "llama")
    if not target.on_gpu:  # A replayed graph makes no call.
        mixes = [set(call["cu_seqlens_q"].diff().tolist()) for call in calls["attention"]]
        assert any(1 in mix and max(mix) > 1 for mix in mixes)


@needs_engine
@on([Target("cpu", "bf16", 64), Target("cuda", "bf16", 64)])
def test_a_16_bit_model_is_not_switched_to_flash_attention(target, calls):
    model, prompts = small_model("llama", target), random_prompts()
    assert_as_eager(model, prompts, generate_batch(model, prompts), tie=0.3)
    assert calls["attention"]
    assert calls["attention_with_cache"]


@needs_engine
def test_the_block_table_can_be_turned_off(calls):
    model, prompts = small_model("llama"), random_prompts()
    assert_as_eager(model, prompts, generate_batch(model, prompts, max_blocks_per_request=0))
    assert not calls["attention_with_cache"]


@needs_engine
def test_compiled_steps_with_their_padding():
    model, prompts = small_model("llama", num_hidden_layers=1), random_prompts()
    compiled = transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    results = generate_batch(model, prompts, decode_compile_config=compiled)
    assert_as_eager(model, prompts, results)


@needs_engine
def test_a_window_that_the_layer_leaves_to_the_mask():
    model = other_model("phimoe", sliding_window=5, num_local_experts=2)
    prompts = random_prompts()
    assert_as_eager(model, prompts, generate_batch(model, prompts))


@needs_engine
def test_a_model_that_changes_cached_values_gets_no_block_table(monkeypatch):
    model, prompts = other_model("diffllama"), random_prompts()
    assert_as_eager(model, prompts, generate_batch(model, prompts))

    monkeypatch.setattr(_batching, "_CHANGE_CACHED", ())
    errors = [result.error for result in generate_batch(model, prompts)]
    assert any("set max_blocks_per_request=0" in (error or "") for error in errors)


@needs_engine
def test_other_implementations_are_left_alone(calls):
    model, prompts = small_model("llama"), random_prompts()
    model.set_attn_implementation("eager")
    assert_as_eager(model, prompts, generate_batch(model, prompts))
    assert calls == {"attention": [], "attention_with_cache": []}


@pytest.mark.skipif(_batching.has_known_protocol(), reason="needs an older transformers")
def test_an_unknown_engine_is_refused():
    with pytest.raises(NotImplementedError, match="this version of transformers"):
        small_model("llama").init_continuous_batching()


@pytest.mark.parametrize("name", ["attention_mask", "position_bias", "indices", "sample_weights"])
def test_what_cannot_follow_the_requests_is_refused(name):
    attnkit.transformers.register()
    extras = {"read_index": [], "write_index": [], "cu_seq_lens_q": CPU.offsets([3])}
    extras[name] = torch.zeros(1, 1, 3, 3)
    with pytest.raises(NotImplementedError, match=f"^{name}: "):
        attend(*CPU.qkv(3, batch=1), extras.pop("attention_mask", None), **extras)


@on(EACH_DEVICE)
def test_padded_steps_on_the_engines_pages(target):
    """The arguments of a captured step, as the engine lays them out. No engine is needed."""
    attnkit.transformers.register()
    q, k, v = target.qkv(4, batch=1, heads=4, kv_heads=2)
    pool = target.randn(18, 4, 2, target.dim)  # pages of keys and of values in turn
    of_queries, of_keys = target.offsets([0] * 4), target.offsets([0] * 4)
    table = torch.full((4, 3), -1, dtype=torch.int32, device=target.device)
    extras = {"read_index": [], "write_index": [], "k_cache": pool[:-1], "v_cache": pool[1:]}
    extras |= {"cu_seq_lens_q": of_queries, "cu_seq_lens_k": of_keys, "block_table": table}
    extras[UNWRITTEN] = k.transpose(1, 2), v.transpose(1, 2)

    def step():
        return attend(q, k, v, **extras)[0]

    graph, out = capture(step) if target.on_gpu else (None, None)
    for lengths in ([12, 1, 5], [9]):
        padding = [0] * (4 - len(lengths))
        of_queries.copy_(target.offsets([1] * len(lengths) + padding))
        of_keys.copy_(target.offsets(lengths + padding))
        table.fill_(-1)[: len(lengths)] = 2 * torch.randperm(9).view(3, 3)[: len(lengths)]
        before = pool.clone()
        if graph:
            graph.replay()
        else:
            out = step()

        assert_zero(out[len(lengths) :])
        for b, length in enumerate(lengths):
            page, offset = table[b, (length - 1) // 4], (length - 1) % 4
            before[page, offset], before[page + 1, offset] = k[0, b], v[0, b]
            keys, values = (before[table[b] + n].flatten(0, 1)[None, :length] for n in (0, 1))
            ExpectedForward(q[:, b : b + 1], keys, values).check({"out": out[None, b : b + 1]})
        assert torch.equal(pool, before)
