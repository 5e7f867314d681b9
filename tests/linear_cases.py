"""Draws calls of linear attention, and runs and judges those and calls of the delta rule."""

from contextlib import ExitStack
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

import attnkit
from linear_reference import chunked, recurrence, reference_linear
from poison import poisoned_scratch
from targets import Target

FLOATS = ("q", "k", "v", "slope", "log_gate", "state", "beta")
# Those with an axis of tokens.
TOKENS = ("q", "k", "v", "log_gate", "beta")

# Each instruction set and dtype, and each kind of GPU kernel, at least once.
CPU = [
    Target("generic", "fp32", 24),
    Target("avx2", "fp16", 40),
    Target("avx512", "fp32", 64),
    Target("cpu", "fp32", 72),
    Target("cpu", "bf16", 64),
    Target("cpu", "fp64", 17),
]
TUNED = [Target("cuda", "bf16", 128), Target("cuda", "fp16", 64)]
PORTABLE = [Target("sm80", "bf16", 128), Target("cuda", "fp32", 37)]
GENERAL = [Target("cuda", "fp32", 260)]
USUAL = [*CPU, *TUNED, *PORTABLE, Target("sm80", "fp16", 88), *GENERAL]
EACH_KERNEL = [Target("cpu", "fp32", 40), TUNED[0], *PORTABLE]


def draw(
    target,
    length,
    *,
    batch=2,
    heads=2,
    group=1,
    v_dim=None,
    channels=False,
    lengths=None,
    first=0,
    only=FLOATS,
):
    """Unit-scale arguments. Memories last from tens of tokens in the first head to thousands.

    With `lengths`, sequences are packed into the `length` tokens from token `first` on.
    """
    tokens = (batch, length) if lengths is None else (length,)
    sequences = batch if lengths is None else len(lengths)
    v_heads, v_dim, wide = heads * group, v_dim or target.dim, target.lse_dtype
    rates = torch.logspace(-1.5, -3.5, v_heads, dtype=wide, device=target.device)
    rates = rates if v_heads > 1 else rates / 16
    gates = target.randn(*tokens, v_heads, target.dim if channels else 1, dtype=wide).square()
    gates *= -rates[:, None]
    arguments = {
        "q": target.randn(*tokens, heads, target.dim),
        "k": target.randn(*tokens, heads, target.dim),
        "v": target.randn(*tokens, v_heads, v_dim),
        "slope": rates,
        "log_gate": gates if channels else gates[..., 0],
        "state": target.randn(sequences, v_heads, target.dim, v_dim, dtype=wide),
    }
    arguments = {name: x for name, x in arguments.items() if name in (*"qkv", *only)}
    return arguments | ({} if lengths is None else {"cu_seqlens": target.offsets(lengths, first)})


def draw_upstream(arguments):
    """Gradients for out and the final state."""
    q, v = arguments["q"], arguments["v"]
    sequences = len(arguments["cu_seqlens"]) - 1 if "cu_seqlens" in arguments else len(q)
    shape = sequences, v.shape[-2], q.shape[-1], v.shape[-1]
    wide = torch.promote_types(q.dtype, torch.float32)
    d_out = torch.randn(v.shape, dtype=v.dtype, device=v.device)
    return d_out, torch.randn(shape, dtype=wide, device=v.device)


def function_for(arguments, suffix=""):
    """The function of the rule that takes these arguments."""
    return getattr(attnkit, f"{'delta' if 'beta' in arguments else 'linear'}_attention{suffix}")


def differentiated(attend, arguments, upstream, dtype=None, trained=FLOATS):
    """Both results and the gradients, by name. Nothing here is forbidden in a graph's capture."""
    floats = {n: x.detach().to(dtype or x.dtype) for n, x in arguments.items() if n in FLOATS}
    leaves = {name: x.requires_grad_() for name, x in floats.items() if name in trained}
    out, final_state = attend(**(arguments | floats))
    used = [
        (x, d.to(x.dtype))
        for x, d in zip((out, final_state), upstream, strict=True)
        if d is not None and x.requires_grad
    ]
    results = {"out": out.detach(), "final_state": final_state.detach()}
    if not used:
        return results | {f"d_{name}": torch.zeros_like(x) for name, x in leaves.items()}
    outputs, d_outputs = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), d_outputs, materialize_grads=True)
    return results | {f"d_{name}": x for name, x in zip(leaves, found, strict=True)}


class _Round(torch.autograd.Function):
    """Rounds a value and its gradient, as storing them in a narrow dtype would."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.to(dtype).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).to(gradient.dtype), None


def plain_linear(dtype, run=0, **arguments):
    """Chunks of 64 with fp32 sums and states, whose products take their operands in `dtype`.

    Runs 1 to 7 have other rounding errors of the same size: their operands have another unit, and
    their beta is off as if by the rounding of a key's norm.
    """
    unit = 2 ** (run / 8)
    if run and arguments.get("beta") is not None:
        arguments["beta"] = arguments["beta"] * (1 + (-1) ** run * torch.finfo(torch.float32).eps)
    form = partial(chunked, rounded=lambda x: _Round.apply(x / unit, dtype) * unit)
    return reference_linear(form, **arguments)


exact_linear = partial(reference_linear, chunked)
by_recurrence = partial(reference_linear, recurrence)


def _luck(count):
    """The error of a few values says little about their spread."""
    return 1 + 32 / max(count, 1)


class Expected:
    """The true results of a call, and how far from them a sound kernel may be.

    A 16-bit result may have twice the error of plain chunked arithmetic in that dtype, or one
    rounding of its own. So may an fp32 result of the delta rule, whose inverse can magnify errors.
    Each head is judged alone, as their sizes differ with their decays.

    Where a few roundings make most of an error, plain arithmetic may be lucky, so the worst of
    eight runs counts. Under `parallel_keys` every token rounds alike, and errors add up.
    """

    def __init__(
        self,
        arguments,
        upstream=(None, None),
        exact=exact_linear,
        trained=FLOATS,
        parallel_keys=False,
    ):
        self.dtype = arguments["q"].dtype
        self.exact = differentiated(exact, arguments, upstream, torch.float64, trained)
        self.plain, self.later_runs = [self.exact], ()
        self.row_axes = arguments["v"].ndim - 1
        if self.dtype.itemsize == 2 or (self.dtype.itemsize == 4 and "beta" in arguments):
            # Later runs wait for a miss, by when the caller may have changed its arrays.
            arguments, upstream = tree_map_only(torch.Tensor, torch.clone, (arguments, upstream))
            forms = (partial(plain_linear, self.dtype, run) for run in range(8))
            runs = (differentiated(f, arguments, upstream, torch.float32, trained) for f in forms)
            self.plain, self.later_runs = [next(runs)], runs
        # In wider dtypes, rounding in the sums outweighs that of the results.
        self.eps = torch.finfo(self.dtype).eps * {2: 1, 4: 64, 8: 4096}[self.dtype.itemsize]
        if parallel_keys:
            self.eps *= {2: 4, 4: 32, 8: 1}[self.dtype.itemsize]
        # Plain arithmetic in chunks of another size differs by this much on parallel keys.
        self.slack = 2.5 if parallel_keys and self.dtype.itemsize == 2 else 1
        # What is below the smallest normal number of the arithmetic may be flushed to zero.
        self.floor = {torch.float16: 1e-6, torch.float64: 1e-290}.get(self.dtype, 1e-30)
        self.slope_terms = None
        if "slope" in arguments and "slope" in trained:
            self.slope_terms = self._slope_terms(arguments, upstream, exact)

    def _slope_terms(self, arguments, upstream, exact):
        """d_slope is one sum of the tokens' gradients for each head, and may be near 0 by luck."""
        gradients = self.exact.get("d_log_gate")
        if gradients is None:
            gated = arguments | {"log_gate": torch.zeros_like(arguments["v"][..., 0])}
            gradients = differentiated(exact, gated, upstream, torch.float64, ["log_gate"])
            gradients = gradients["d_log_gate"]
        return gradients.movedim(self.row_axes - 1, -1).flatten(0, -2)

    def check(self, results):
        if self._too_large(results):
            self.plain += (
                run for run in self.later_runs if all(x.isfinite().all() for x in run.values())
            )
            too_large = self._too_large(results)
            assert not too_large, f"errors as multiples of what is allowed: {too_large}"

    def _too_large(self, results):
        ratios = {}
        for name, got in results.items():
            assert got.shape == self.exact[name].shape, name
            if got.numel() > 0:
                ratios |= self._ratios(name, got)
        values = torch.stack(list(ratios.values())).tolist() if ratios else []
        return {name: x for name, x in zip(ratios, values, strict=True) if not x <= 1}

    def _ratios(self, name, got):
        exact = self.exact[name]
        eps = max(self.eps, torch.finfo(got.dtype).eps)
        if name == "d_slope":
            count = max(len(self.slope_terms), 1)
            # Each term may be off by the floor, with a sign of its own.
            floor = self.floor * count**0.5
            allowed = 2 * eps * self.slope_terms.abs().sum(0) * _luck(count) + floor
            return {name: ((got - exact).abs() / allowed).max()}

        plain = [run[name].to(got.dtype) - exact for run in self.plain]
        head_axis = 1 if "state" in name else self.row_axes - 1
        terms = torch.stack([x.movedim(head_axis, 0) for x in (got - exact, exact, *plain)])
        terms = terms.reshape(*terms.shape[:2], -1)
        luck = _luck(terms.shape[-1])
        if name == "d_log_gate":
            # Neighbouring tokens share most of their terms, so these count as few values too.
            eps *= 3

        def ratio(sizes, rounding):
            error, value, plain = sizes[0], sizes[1], sizes[2:].amax(0)
            allowed = torch.maximum(2 * plain, rounding * eps * value)
            return (error / (self.slack * luck * allowed + self.floor)).max()

        return {
            f"{name} rms": ratio(terms.square().mean(-1).sqrt(), 0.5),
            f"{name} max": ratio(terms.abs().amax(-1), 1),
        }


def run_linear(arguments, upstream, trained=FLOATS):
    device = arguments["q"].device

    def attend(**arrays):
        passes.enter_context(poisoned_scratch(device))
        results = function_for(arrays)(**arrays)
        passes.enter_context(poisoned_scratch(device))
        return results

    with ExitStack() as passes:
        return differentiated(attend, arguments, upstream, trained=trained)


def check_linear(arguments, upstream=None, exact=exact_linear, trained=FLOATS, parallel_keys=False):
    """Checks both results and the gradients of the `trained` arrays, and returns them."""
    upstream = upstream or draw_upstream(arguments)
    results = run_linear(arguments, upstream, trained)
    assert results["out"].dtype == arguments["q"].dtype
    assert results["final_state"].dtype == torch.promote_types(results["out"].dtype, torch.float32)
    Expected(arguments, upstream, exact, trained, parallel_keys).check(results)
    return results


def step_of(target, arguments, slots, pool=5, pool_dtype=None):
    """The arguments of a step of these tokens, on a pool of random states."""
    step = {name: x for name, x in arguments.items() if name != "state"}
    shape = step["v"].shape[2], step["q"].shape[-1], step["v"].shape[-1]
    states = target.randn(pool, *shape, dtype=pool_dtype or target.lse_dtype)
    return step | {"states": states, "slots": target.indices(slots)}


def draw_step(target, slots, **sizes):
    """One token of linear attention for each slot, on a pool of five states."""
    return step_of(target, draw(target, 1, batch=len(slots), **sizes), slots)


def _pool_after(arguments, pool, targets):
    """The exact pool, and which of its slots were written."""
    exact = {name: x.double() if name in FLOATS else x for name, x in arguments.items()}
    pool, written = pool.double().clone(), pool.new_zeros(len(pool), dtype=torch.bool)
    for at, slots in enumerate(targets.unbind(1)):
        token = {name: exact[name][:, at, None] for name in TOKENS if name in exact}
        _, exact["state"] = by_recurrence(**exact | token)
        pool[slots[slots >= 0]] = exact["state"][slots >= 0]
        written[slots[slots >= 0]] = True
    return pool, written


def check_step(step, decode=None, faulty=()):
    """Checks the output, the updated states, and that no other state has changed.

    The `faulty` entries must give NaN and touch nothing.
    """
    states, before = step["states"], step["states"].clone()
    slots = torch.as_tensor(step["slots"], device=states.device).long()
    live, tokens = slots >= 0, step["q"].shape[1]
    live[list(faulty)] = False
    targets = torch.nn.functional.pad(slots[:, None], (tokens - 1, 0), value=-1)
    targets = torch.as_tensor(step.get("token_slots", targets), device=states.device).long()
    arguments = {n: x for n, x in step.items() if n not in ("states", "slots", "token_slots")}
    arguments |= {name: step[name][live] for name in TOKENS if name in step}
    wide = torch.promote_types(step["q"].dtype, torch.float32)
    arguments["state"] = before[slots[live]].to(wide)
    expected = Expected(arguments, exact=by_recurrence, trained=())
    exact, written = _pool_after(arguments, before, targets[live])

    with poisoned_scratch(states.device):
        out = (decode or function_for(step, "_decode"))(**step)
    assert (out.shape, out.dtype) == (step["v"].shape, step["v"].dtype)
    assert not out[slots == -1].any()
    assert out[list(faulty)].isnan().all()
    expected.check({"out": out[live]})
    # A state is rounded to 16 bits only where it is stored in them.
    error = 8 * tokens**0.5 * torch.finfo(wide).eps
    stored = 0 if states.dtype == wide else torch.finfo(states.dtype).eps / 2
    got = states[written].double()
    subnormal = stored * torch.finfo(states.dtype).smallest_normal
    torch.testing.assert_close(got, exact[written], rtol=error + stored, atol=2 * error + subnormal)
    assert states[~written].equal(before[~written])
