"""Runs attnkit and judges its results against the fp64 reference on the same device."""

import torch

import attnkit
from poison import poisoned_scratch
from reference import reference_attention

TRAINED_OPTIONS = ("bias", "sinks")
NOT_FOR_REFERENCE = ("mask", "seed", "deterministic")


def _leaves(q, k, v, options, dtype=None):
    arrays = {"q": q, "k": k, "v": v} | {n: options[n] for n in TRAINED_OPTIONS if n in options}
    return {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in arrays.items()}


def _gradients(results, upstream, leaves):
    used = [(x, d.to(x.dtype)) for x, d in zip(results, upstream, strict=True) if d is not None]
    outputs, d_outputs = zip(*used, strict=True)
    found = torch.autograd.grad(
        outputs, list(leaves.values()), d_outputs, retain_graph=True, materialize_grads=True
    )
    return {f"d_{name}": gradient for name, gradient in zip(leaves, found, strict=True)}


def run_attention(q, k, v, d_out, d_lse=None, **options):
    """attnkit's out, lse and gradients, by name."""
    leaves = _leaves(q, k, v, options)
    with poisoned_scratch(q.device):
        out, lse = attnkit.attention(**(options | leaves), return_lse=True)
    with poisoned_scratch(q.device):
        gradients = _gradients((out, lse), (d_out, d_lse), leaves)
    return {"out": out.detach(), "lse": lse.detach()} | gradients


class Bounds:
    """The true results of a call, and how far from them a sound kernel may be.

    A 16-bit result may have twice the error of plain arithmetic in that dtype. Where that is nearly
    exact, what remains is the rounding of the result itself and, for gradients, of the stored
    output that they are computed from. A subclass gives the `exact` and `plain` results by name.
    """

    def __init__(self, q, k, softcap):
        self.softcap = softcap or 0
        self.score_count = q.shape[:-1].numel() * k.shape[-3]
        self.sum_eps = torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps
        self.narrow = q.itemsize == 2
        # In wider dtypes, rounding in the sums and in lse outweighs that of the results.
        self.eps = torch.finfo(q.dtype).eps * {2: 1, 4: 32, 8: 1024}[q.itemsize]
        self.drift = {}

    def check(self, results):
        """`results` may hold any of out, lse and the gradients."""
        ratios = {}
        for name, got in results.items():
            assert got.shape == self.exact[name].shape, name
            if got.numel() > 0:
                ratios |= self._lse_ratio(got) if name == "lse" else self._ratios(name, got)
        values = torch.stack(list(ratios.values())).tolist() if ratios else []
        too_large = {name: x for name, x in zip(ratios, values, strict=True) if not x <= 1}
        assert not too_large, f"errors as multiples of what is allowed: {too_large}"

    def _lse_ratio(self, got):
        exact = self.exact["lse"]
        error = (got - exact).masked_fill(got == exact, 0).abs()
        size = exact.nan_to_num(neginf=0).abs()
        if self.narrow:
            # A GPU's tanh is good to 2^-11.
            allowed = 3e-4 + 2e-5 * size + 2**-10 * self.softcap
        else:
            allowed = self.eps * (1 + size.max() + self.softcap)
        return {"lse": (error / allowed).max()}

    def _score_rounding(self):
        """The error of a large score is its weight's relative error, in any fp32 arithmetic.

        Few keys then carry the weight, so the errors of two sound kernels differ by up to 4x.
        """
        lse = self.exact["lse"].nan_to_num(0, posinf=0, neginf=0)
        return 8 * self.sum_eps * (lse.abs().max().clamp(8, 64) - 8) if lse.numel() else 0

    def _ratios(self, name, got):
        exact = self.exact[name]
        drift = self.drift.get(name, exact.new_zeros(()).expand_as(exact))
        terms = torch.stack([got - exact, self.plain[name] - exact, exact, drift]).reshape(4, -1)
        eps = max(self.eps, torch.finfo(got.dtype).eps)
        if name == "d_bias":
            # A broadcast bias sums many scores' gradients, in the precision of lse.
            summed = self.score_count / got.numel()
            eps = max(eps, self.sum_eps * summed**0.5 / 2)
        if not self.narrow:
            eps += self._score_rounding()
        # The error of a few values says little about their spread.
        luck = 1 + 8 / got.numel()
        subnormal = torch.finfo(got.dtype).smallest_normal * torch.finfo(got.dtype).eps

        def ratio(sizes, rounding):
            error, plain, value, shifted = sizes
            allowed = torch.maximum(2 * plain, rounding * (eps * value + 2 * shifted))
            return error / (luck * allowed + subnormal)

        return {
            f"{name} rms": ratio(terms.square().mean(1).sqrt(), 0.5),
            f"{name} max": ratio(terms.abs().amax(1), 1),
        }


class Expected(Bounds):
    """For out, lse and the gradients."""

    def __init__(self, q, k, v, d_out, d_lse=None, **options):
        super().__init__(q, k, options.get("softcap"))
        options = {name: x for name, x in options.items() if name not in NOT_FOR_REFERENCE}

        leaves = _leaves(q, k, v, options, torch.float64)
        out, lse = reference_attention(**(options | leaves))
        self.exact = {"out": out.detach(), "lse": lse.detach()}
        self.exact |= _gradients((out, lse), (d_out, d_lse), leaves)

        # Rounding the output shifts each row's d_out . out, which acts as a gradient of lse.
        shift = (out.detach() * (0 if d_out is None else d_out)).norm(dim=-1) * self.eps / 2
        self.drift = _gradients((lse,), (shift * torch.randn_like(shift).sign(),), leaves)

        self.plain = self.exact
        if q.dtype != torch.float64:
            leaves = _leaves(q, k, v, options, torch.float32)
            out, lse = reference_attention(**(options | leaves), rounding=q.dtype)
            self.plain = {"out": out.detach()} | _gradients((out, lse), (d_out, d_lse), leaves)


class ExpectedForward(Bounds):
    """For out and lse alone. `k` and `v` may be wider than `q`."""

    def __init__(self, q, k, v, **options):
        super().__init__(q, k, options.get("softcap"))
        out, lse = reference_attention(q.double(), k.double(), v.double(), **options)
        self.exact = self.plain = {"out": out, "lse": lse}
        if q.dtype != torch.float64:
            arrays = q.float(), k.float(), v.float()
            self.plain = {"out": reference_attention(*arrays, **options, rounding=q.dtype)[0]}


def random_d_out(q, v):
    return torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)


def check_attention(q, k, v, *, d_out=None, d_lse=None, sees=None, kept=None, **options):
    """Checks out, lse and every gradient, and returns them.

    `sees` and `kept` tell the reference what `mask` and dropout do.
    """
    d_out = random_d_out(q, v) if d_out is None else d_out
    results = run_attention(q, k, v, d_out, d_lse, **options)
    assert results["out"].dtype == q.dtype
    assert results["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    Expected(q, k, v, d_out, d_lse, sees=sees, kept=kept, **options).check(results)
    return results


def assert_zero(*tensors):
    for tensor in tensors:
        assert not tensor.any()
