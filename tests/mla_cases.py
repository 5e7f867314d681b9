"""Random inputs for latent attention, its definition, and its judge."""

import pytest
import torch

import attnkit
from attnkit._ops.mla import budget, cost
from checking import Bounds, _gradients
from poison import poisoned_scratch
from reference import reference_attention

FORMS = ["fused", "absorbed", "expanded"]
DEEPSEEK = {"rank": 512, "dim": 128, "rope_dim": 64}


def in_forms(*forms):
    """Runs a test once for each form, or for all. Its module imports `forced_form`."""
    return pytest.mark.parametrize("form", forms or FORMS, indirect=True)


@pytest.fixture(name="form")
def forced_form(request, monkeypatch):
    monkeypatch.setenv("ATTNKIT_MLA_FORM", request.param)
    return request.param


@pytest.fixture
def small_groups(monkeypatch):
    """Holds small problems to the same share of their expanded size as large ones."""
    monkeypatch.setattr(budget, "LEAST_BYTES", 0)
    monkeypatch.setattr(budget, "LEAST_STRIP_TOKENS", 9)
    cached = cost.choose_forward, cost.choose_backward, budget.room_in_backward
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


def draw(target, q_len, k_len=None, *, batch=2, heads=3, rank=24, dim=None, v_dim=None, rope_dim=0):
    """The arrays by name, with keys and values of unit variance. No `batch` packs them."""
    dim = dim or target.dim
    leading = () if batch is None else (batch,)
    queries, keys = (*leading, q_len, heads), (*leading, q_len if k_len is None else k_len)
    arrays = {
        "q": target.randn(*queries, dim),
        "kv_latent": target.randn(*keys, rank),
        "w_up_k": target.randn(rank, heads, dim) * rank**-0.5,
        "w_up_v": target.randn(rank, heads, v_dim or dim) * rank**-0.5,
    }
    if rope_dim:
        arrays["q_rope"] = target.randn(*queries, rope_dim)
        arrays["k_rope"] = target.randn(*keys, rope_dim)
    return arrays


def reference_mla(
    q, kv_latent, w_up_k, w_up_v, q_rope=None, k_rope=None, causal=True, rounding=None, **options
):
    """Expands every key and value. `rounding` is as in `reference_attention`."""

    def step(x):
        return x if rounding is None else x.to(rounding).to(x.dtype)

    latent = step(kv_latent)
    k, v = (torch.einsum("...r,rhd->...hd", step(latent), step(w)) for w in (w_up_k, w_up_v))
    if q_rope is not None:
        q = torch.cat([q, q_rope], -1)
        k = torch.cat([k, step(k_rope)[..., None, :].expand(*k.shape[:-1], -1)], -1)
    return reference_attention(q, k, v, causal=causal, rounding=rounding, **options)


def leaves_of(arrays, dtype=None):
    return {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in arrays.items()}


class ExpectedMla(Bounds):
    """For out, lse and the gradients."""

    def __init__(self, arrays, d_out, d_lse=None, **options):
        q = arrays["q"]
        super().__init__(q, arrays["kv_latent"][..., None, :], softcap=None)
        options = {name: x for name, x in options.items() if name not in ("mask", "deterministic")}

        def results_in(dtype, rounding=None):
            leaves = leaves_of(arrays, dtype)
            out, lse = reference_mla(**leaves, **options, rounding=rounding)
            results = {"out": out.detach(), "lse": lse.detach()}
            return results | _gradients((out, lse), (d_out, d_lse), leaves), lse, leaves

        self.exact, lse, leaves = results_in(torch.float64)
        # Rounding the output shifts each row's d_out . out, which acts as a gradient of lse.
        shift = (self.exact["out"] * (0 if d_out is None else d_out)).norm(dim=-1) * self.eps / 2
        self.drift = _gradients((lse,), (shift * torch.randn_like(shift).sign(),), leaves)
        self.plain = self.exact
        if q.dtype != torch.float64:
            self.plain = results_in(torch.float32, rounding=q.dtype)[0]

    def _lse_ratio(self, got):
        """Rounded keys, or rounded absorbed queries, move lse as they do in plain arithmetic."""
        if not self.narrow:
            return super()._lse_ratio(got)
        exact = self.exact["lse"]
        error, plain = (
            (x - exact).masked_fill(x == exact, 0).abs().max() for x in (got, self.plain["lse"])
        )
        # The largest of a few hundred errors varies more than their typical size does.
        return {"lse": error / torch.clamp(3 * plain, min=self.eps)}


def random_d_out(arrays):
    q = arrays["q"]
    return torch.randn(*q.shape[:-1], arrays["w_up_v"].shape[-1], dtype=q.dtype, device=q.device)


def run_mla(arrays, d_out, d_lse=None, **options):
    """attnkit's out, lse and gradients, by name."""
    leaves, device = leaves_of(arrays), arrays["q"].device
    with poisoned_scratch(device):
        out, lse = attnkit.mla_attention(**leaves, **options, return_lse=True)
    with poisoned_scratch(device):
        gradients = _gradients((out, lse), (d_out, d_lse), leaves)
    return {"out": out.detach(), "lse": lse.detach()} | gradients


def check_mla(arrays, *, d_out=None, d_lse=None, sees=None, **options):
    """Checks out, lse and every gradient, and returns them. `sees` says what `mask` does."""
    d_out = random_d_out(arrays) if d_out is None else d_out
    results = run_mla(arrays, d_out, d_lse, **options)
    dtype = arrays["q"].dtype
    assert results["out"].dtype == dtype
    assert results["lse"].dtype == torch.promote_types(dtype, torch.float32)
    ExpectedMla(arrays, d_out, d_lse, sees=sees, **options).check(results)
    return results
