"""vLLM's whole engine on attnkit, against transformers. It needs a GPU, or a CPU build of vLLM."""

from importlib.util import find_spec

import pytest
import torch
from vllm import LLM, SamplingParams

from transformers_cases import small_config, transformers

ON_GPU = torch.cuda.is_available()
if not ON_GPU and find_spec("vllm._C") is None:
    pytest.skip("this build of vLLM needs a GPU", allow_module_level=True)

NEW_TOKENS = 12
STEP_TOKENS = 48


def watch_steps(worker):
    """Runs in vLLM's worker. It keeps each step's query lengths."""
    from attnkit.vllm._metadata import AttnkitMetadataBuilder

    build, worker.steps = AttnkitMetadataBuilder.build, []

    def watched(*arguments, **options):
        metadata = build(*arguments, **options)
        worker.steps.append(metadata.query_starts.diff().tolist())
        return metadata

    AttnkitMetadataBuilder.build = watched


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_tokens_are_those_of_transformers(family, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send it `watch_steps`
    if not ON_GPU:
        monkeypatch.setenv("ATTNKIT_VLLM_CPU", "1")
    config = small_config(
        family, 64, hidden_size=128, initializer_range=0.1, max_position_embeddings=256
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().save_pretrained(tmp_path)
    prompts = [torch.randint(config.vocab_size, (n,)).tolist() for n in (150, 3, 70, 1, 33)]
    prompts.append(prompts[0][:140] + prompts[1])  # found in the prefix cache

    engine = LLM(
        str(tmp_path),
        attention_backend="ATTNKIT",
        dtype="bfloat16" if ON_GPU else "float32",
        enforce_eager=not ON_GPU,
        skip_tokenizer_init=True,
        max_num_batched_tokens=STEP_TOKENS,
        max_num_seqs=4,
        kv_cache_memory_bytes=2**25,
    )
    engine.collective_rpc(watch_steps)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    (steps,) = engine.collective_rpc(lambda worker: worker.steps)
    engine.llm_engine.engine_core.shutdown()
    assert any(1 in step and max(step) > 1 for step in steps)
    assert max(map(sum, steps)) == STEP_TOKENS

    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor(result.outputs[0].token_ids)
        assert len(tokens) == NEW_TOKENS
        logits = model(torch.tensor([prompt + tokens[:-1].tolist()])).logits[0, -NEW_TOKENS:]
        behind = logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]
        assert behind.max() <= (0.2 * logits.std() if ON_GPU else 0)  # bf16 may break a near tie
