"""`return_max_logit`: each row's largest visible score."""

import pytest
import torch

import attnkit
from checking import Expected, random_d_out
from compiling import compiled, fresh_compiler  # noqa: F401
from mask_cases import Draw
from poison import poisoned_scratch
from reference import reference_scores
from targets import EACH_DEVICE, EVERY, ONE_CPU, USUAL, Target, on


def expected_max_logit(q, k, **options):
    for unseen in ("mask", "sinks", "dropout_p", "seed"):
        options.pop(unseen, None)
    top = reference_scores(q.double(), k.double(), **options).amax(-1).transpose(1, 2)
    return top[0] if q.ndim == 3 else top


def assert_right(got, q, k, **options):
    """Scores are summed in fp32 from exact products. A GPU's tanh is good to 2^-11."""
    assert got.dtype == torch.promote_types(q.dtype, torch.float32)
    tolerance = 1e-12 if q.dtype == torch.float64 else 2e-5
    capping = 2**-10 * options.get("softcap", 0) * (q.itemsize == 2)
    expected = expected_max_logit(q, k, **options)
    torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance + capping)


def check(q, k, v, sees=None, **options):
    with poisoned_scratch(q.device):
        out, lse, top = attnkit.attention(
            q, k, v, return_lse=True, return_max_logit=True, **options
        )
    assert_right(top, q, k, sees=sees, **options)
    alone = attnkit.attention(q, k, v, return_lse=True, **options)
    torch.testing.assert_close((out, lse), alone, rtol=0, atol=0)
    return top


@pytest.mark.sanitizer
@on(EVERY)
def test_causal_rows_and_empty_ones(target):
    top = check(*target.qkv(150, 131, heads=4, kv_heads=2), causal=True)
    assert (top[:, :19] == -torch.inf).all()


@on(USUAL)
@pytest.mark.parametrize(("q_len", "k_len"), [(150, 200), (1, 5000), (5, 700)])
@pytest.mark.parametrize("scale", [None, -0.3, 0.0])
def test_sinks_stay_aside_also_where_keys_are_split(target, q_len, k_len, scale):
    q, k, v = target.qkv(q_len, k_len, batch=1, heads=4, kv_heads=1)
    sinks = torch.tensor([30.0, -torch.inf, 0.5, -30.0], device=target.device)
    check(q, k, v, sinks=sinks, scale=scale)


@on(USUAL)
@pytest.mark.parametrize("q_len", [3, 150])
def test_a_mask(target, q_len):
    case = Draw(target, q_len, 700).ranges(3)
    check(*target.qkv(q_len, 700), **case.options)


@on(USUAL)
def test_modifiers_count_and_dropout_does_not(target):
    bias = target.randn(67, 131).masked_fill(target.booleans(0.3, 67, 1), -torch.inf)
    modifiers = {"softcap": 3.0, "alibi_slopes": [0.1, 0.2], "bias": bias}
    check(*target.qkv(67, 131), dropout_p=0.5, seed=1, **modifiers)


@on(USUAL)
def test_packed_tokens_outside_every_sequence_are_empty(target):
    offsets = target.offsets([131, 0, 60], first=3)
    top = check(*target.packed_qkv(201), cu_seqlens_q=offsets, causal=True)
    assert (top[:3] == -torch.inf).all()


@on([Target("cuda", "bf16", 576)])
def test_latent_decoding(target):
    q, k, _ = target.qkv(2, 1500, heads=16, kv_heads=1)
    assert attnkit.explain(q, k, k[..., :512]).startswith(
        "sm90 latent decode" if target.on_hopper else "sm80 decode"
    )
    check(q, k, k[..., :512], sinks=target.randn(16) + 9)


@on(USUAL)
@pytest.mark.parametrize(("q_len", "k_len"), [(150, 200), (2, 5000)])
def test_a_nan_score_shows_in_its_rows_alone(target, q_len, k_len):
    q, k, v = target.qkv(q_len, k_len, batch=1)
    k[0, 77, 0, 0] = torch.nan
    _, top = attnkit.attention(q, k, v, return_max_logit=True)
    assert top[..., 0].isnan().all()
    assert top[..., 1].isfinite().all()


@on(EACH_DEVICE)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("return_lse", [False, True])
def test_it_has_no_gradient_and_leaves_the_others_theirs(target, compiles, return_lse):
    def attend(q, k, v):
        return attnkit.attention(q, k, v, causal=True, return_lse=return_lse, return_max_logit=True)

    q, k, v = (x.requires_grad_() for x in target.qkv(70))
    *results, top = (compiled(attend) if compiles else attend)(q, k, v)
    assert len(results) == 1 + return_lse
    assert not top.requires_grad
    assert_right(top, q, k, causal=True)
    upstream = [random_d_out(q, v), torch.randn_like(top)][: len(results)]
    gradients = torch.autograd.grad(results, (q, k, v), upstream)
    expected = Expected(q, k, v, *upstream, causal=True)
    expected.check(dict(zip(("d_q", "d_k", "d_v"), gradients, strict=True)))


@on(EACH_DEVICE)
def test_exported(target, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attnkit.attention(q, k, v, return_max_logit=True)[1]

    torch.export.save(torch.export.export(Layer(), target.qkv(70)), tmp_path / "layer.pt2")
    q, k, v = target.qkv(70)
    assert_right(torch.export.load(tmp_path / "layer.pt2").module()(q, k, v), q, k)


@on(ONE_CPU)
def test_numpy(target):
    q, k, v = target.qkv(70)
    _, top = attnkit.attention(q.numpy(), k.numpy(), v.numpy(), return_max_logit=True)
    assert_right(torch.from_numpy(top), q, k)
