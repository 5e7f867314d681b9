"""The form that transformers' masks take on their way to attnkit."""

import gc
import weakref

import pytest
import torch

import attnkit
from checking import ExpectedForward
from targets import ONE_GPU, on
from transformers_cases import (
    CPU,
    WINDOW,
    attend,
    check_against_eager,
    padding_mask,
    random_tokens,
    small_config,
    small_model,
    transformers,
    watch_attention,
    with_gradients,
)

masking = pytest.importorskip("transformers.masking_utils")

LENGTH = 23
CREATORS = [
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
]


@pytest.fixture
def calls(monkeypatch):
    attnkit.transformers.register()
    return watch_attention(monkeypatch)


def create(creator, implementation, real, **arguments):
    config = small_config("mistral", attention_chunk_size=WINDOW)
    config._attn_implementation = implementation
    return getattr(masking, creator)(config, torch.empty(3, LENGTH, 0), real, None, **arguments)


def check_mask(creator, real, **arguments):
    """attnkit must hide the same keys as eager attention."""
    ours, eager = (create(creator, name, real, **arguments) for name in ("attnkit", "eager"))
    q, k, v = CPU.qkv(LENGTH, batch=3)
    sees = None if eager is None else lambda _: eager == 0
    ExpectedForward(q, k, v, sees=sees).check({"out": attend(q, k, v, ours)})
    if eager is not None:
        assert ours.equal(eager)


@pytest.mark.parametrize("side", ["none", "left", "right", "holes", "empty"])
@pytest.mark.parametrize("creator", CREATORS)
def test_padding_and_windows_take_linear_memory(creator, side, calls):
    real = padding_mask(side, LENGTH)
    if side == "empty":
        real[2] = 0
    check_mask(creator, real)
    assert f"{LENGTH}, {LENGTH}]" not in repr(calls[0].mask)
    assert ("blocks" in repr(calls[0].mask)) == (side == "holes")


@pytest.mark.parametrize("creator", CREATORS[:3])
def test_positions_that_start_again_become_ranges(creator, calls):
    starts = torch.rand(3, LENGTH) < 0.1
    starts[:, 11] = True
    tokens = torch.arange(LENGTH)
    check_mask(creator, None, position_ids=tokens - (tokens * starts).cummax(1).values)
    assert repr(calls[0].mask).startswith("ranges")


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function"])
@pytest.mark.parametrize("creator", CREATORS[:2])
def test_any_overlay_is_honoured(creator, overlay, calls):
    chosen = torch.rand(3, LENGTH, LENGTH) < 0.5
    function = {overlay: lambda batch, head, query, key: chosen[batch, query, key]}
    check_mask(creator, padding_mask("left", LENGTH), **function)


def test_blocks_in_several_pieces_are_honoured(calls):
    if not hasattr(masking, "blockwise_overlay"):
        pytest.skip("this version of transformers has no block_sequence_ids")
    check_mask(CREATORS[0], None, block_sequence_ids=torch.randint(-1, 3, (3, LENGTH)))


def test_a_model_that_joins_its_masks_gets_booleans():
    attnkit.transformers.register()
    config = transformers.AutoConfig.for_model(
        "doge", vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    tokens, real = random_tokens(3, LENGTH), padding_mask("right", LENGTH)

    def run(model):
        return with_gradients(model, model(tokens, attention_mask=real).logits)

    check_against_eager(transformers.AutoModelForCausalLM.from_config(config).eval(), run)


@pytest.mark.parametrize("real", [None, padding_mask("none", LENGTH)], ids=["absent", "ones"])
def test_without_padding_there_is_only_a_band(real, calls):
    small_model("gemma2")(random_tokens(3, LENGTH), attention_mask=real)
    sliding, full = calls
    assert repr(sliding.mask) == f"window({WINDOW - 1}, 0)"
    assert full.options["causal"]
    assert full.mask is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_users_mask_is_followed_and_not_kept_alive(dtype, mode):
    attnkit.transformers.register()
    q, k, v = CPU.qkv(LENGTH)
    mask = torch.empty(2, 1, LENGTH, LENGTH, dtype=dtype)
    for _ in range(2):
        sees = CPU.booleans(0.5, *mask.shape)
        # PyTorch does not count this write.
        mask.numpy()[...] = (sees if dtype == torch.bool else sees.float().log()).numpy()
        with mode():
            out = attend(q, k, v, mask)
        ExpectedForward(q, k, v, sees=lambda _, x=sees: x).check({"out": out})

    alive = weakref.ref(mask)
    gc.disable()
    try:
        del mask
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 4), (False, None), (False, 4)])
def test_without_a_mask_the_layers_own_settings_hold(causal, window, calls):
    q, k, v = CPU.qkv(7, LENGTH)
    distance = torch.arange(LENGTH - 7, LENGTH)[:, None] - torch.arange(LENGTH)
    layer = torch.nn.Module()
    layer.is_causal = causal
    positions = torch.zeros(3, 2, 7, dtype=torch.long)
    out = attend(q, k, v, module=layer, sliding_window=window, position_ids=positions)
    sees = distance.abs() < (window or LENGTH)
    ExpectedForward(q, k, v, causal=causal, sees=lambda _: sees).check({"out": out})


def test_a_bias_over_packed_sequences_counts_from_the_start_of_the_row(calls):
    q, k, v = CPU.qkv(LENGTH, batch=1)
    bias, offsets = CPU.randn(1, 2, LENGTH, LENGTH), CPU.indices([2, 9, 9, 20])
    ids = torch.bucketize(torch.arange(LENGTH), offsets, right=True)
    sees = (ids[:, None] == ids) & (ids > 0) & (ids < len(offsets))
    out = attend(q, k, v, position_bias=bias, cu_seq_lens_q=offsets, is_causal=True)
    ExpectedForward(q, k, v, causal=True, bias=bias, sees=lambda _: sees).check({"out": out})


@on(ONE_GPU)
@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_decoding_step_splits_the_keys(side, cache, target, calls):
    small_model("llama", target).generate(
        random_tokens(3, 300, "cuda"),
        attention_mask=padding_mask(side, 300, "cuda"),
        max_new_tokens=2,
        cache_implementation=cache,
        disable_compile=True,
    )
    q, k, options = calls[-1]
    assert attnkit.explain(q, k, k, **options).startswith(f"{target.family} decode")


@on(ONE_GPU)
@pytest.mark.parametrize("side", ["left", "holes"])
def test_layers_never_wait_for_the_gpu(side, target):
    model = small_model("llama", target)
    real = padding_mask(side, LENGTH, "cuda")
    mask = masking.create_causal_mask(model.config, target.randn(3, LENGTH, 0), real, None)
    q, k, v = target.qkv(LENGTH, batch=3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = attend(q, k, v, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sees = real.bool()[:, None, None]
    ExpectedForward(q, k, v, causal=True, sees=lambda _: sees).check({"out": out})


@pytest.mark.parametrize("mask", [torch.ones(2, 1, 4, 4, dtype=torch.int32), "causal"], ids=type)
def test_other_kinds_of_mask_are_refused(mask, calls):
    with pytest.raises(TypeError, match="attention_mask"):
        attend(*CPU.qkv(4), mask)
