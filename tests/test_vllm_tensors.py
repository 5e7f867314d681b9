"""The part of the vLLM backend that works on tensors alone. It runs without vLLM."""

import pytest
import torch

from attnkit.vllm._tensors import Layer, Step
from checking import ExpectedForward, assert_zero
from graphs import capture
from processes import run_python
from targets import EACH_DEVICE, EVERY, GPU, ONE_GENERAL, SM80, Target, on
from vllm_cases import (
    HEADS,
    KV_HEADS,
    LAYOUTS,
    MOST_REQUESTS,
    MOST_TOKENS,
    SLOPES,
    STEPS,
    Requests,
    layer_cache,
    window_of,
)

NARROW = [Target("cpu", "bf16", 64), *GPU]
OPTIONS = ["window", "sinks", "softcap", "alibi_slopes", "fp8", "window sinks softcap fp8"]


class Served:
    """A layer with the named options, and requests for it."""

    def __init__(self, target, options="", layout="LBNHC", v_dim=None, causal=True, per_head=False):
        sinks = target.randn(HEADS)
        sinks[0] = -torch.inf  # vLLM's value for a head with no sink
        values = {"window": 21, "sinks": sinks, "softcap": 2.0, "alibi_slopes": SLOPES}
        chosen = {name: values[name] for name in options.split() if name != "fp8"}
        fp8, self.causal = "fp8" in options, causal
        self.layer = Layer(target.dim, 0.2, fp8=fp8, **chosen)
        scales = ([0.5, 0.125], [2.0, 0.25]) if per_head else (0.125, 2.0)
        self.scales = tuple(torch.tensor(x, device=target.device) for x in scales)
        cache = layer_cache(target, layout, fp8=fp8, v_dim=v_dim)
        self.requests = Requests(
            target, cache, scales=self.scales if fp8 else None, scale=0.2, **chosen
        )

    def run(self, tokens, count):
        """As in vLLM, q, k, v and the output may be longer than the step."""
        r = self.requests
        step = Step(
            tokens, r.query_starts[: count + 1], r.seq_lens[:count], r.table[:count], self.causal
        )
        self.layer.write(r.k, r.v, r.cache, r.slots[:tokens], self.scales)
        self.layer.attend(r.q, r.cache, step, self.scales, r.out)

    def check_steps(self):
        for step in STEPS:
            self.run(*self.requests.schedule(step))
            self.requests.check(self.requests.out, self.causal)

    def check_padded_steps(self, steps, tokens, count):
        """On a GPU, one graph that was captured with no requests serves them all."""
        requests = self.requests
        requests.schedule({})
        graph = capture(lambda: self.run(tokens, count))[0] if requests.target.on_gpu else None
        for step in steps:
            real, _ = requests.schedule(step)
            if graph:
                graph.replay()
            else:
                self.run(tokens, count)
            requests.check(requests.out)
            assert_zero(requests.out[real:tokens])


@on(EVERY)
def test_mixed_steps(target):
    Served(target).check_steps()


@on(NARROW)
@pytest.mark.parametrize("options", OPTIONS)
def test_options(options, target):
    Served(target, options).check_steps()


@on(NARROW[:2])
@pytest.mark.parametrize("options", ["", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, options, target):
    Served(target, options, layout).check_steps()


@on(NARROW[:2])
def test_a_scale_for_each_head(target):
    Served(target, "fp8", per_head=True).check_steps()


@on([Target("cpu", "fp32", 24), Target("cuda", "bf16", 192)])
def test_narrower_values(target):
    Served(target, v_dim=target.dim * 2 // 3).check_steps()


@on(EACH_DEVICE)
@pytest.mark.parametrize("options", ["", "window alibi_slopes"])
def test_queries_that_see_later_keys(options, target):
    Served(target, options, causal=False).check_steps()


@on([*NARROW, SM80[0], *ONE_GENERAL])
@pytest.mark.parametrize("options", ["", "alibi_slopes", OPTIONS[-1]])
def test_one_padded_graph_serves_every_mix(options, target):
    options = options if target.dtype.itemsize == 2 else options.removesuffix(" fp8")
    Served(target, options).check_padded_steps(STEPS, MOST_TOKENS, MOST_REQUESTS)


@on(NARROW)
@pytest.mark.parametrize("options", ["", OPTIONS[-1]])
def test_a_graph_with_as_many_tokens_as_requests_serves_every_mix(options, target):
    served = Served(target, options)
    served.run(*served.requests.schedule(STEPS[0]))
    steps = [dict.fromkeys("abcdef", 1), {"b": 1, "a": 1}, {"c": 2, "a": 4}, {"a": 6}]
    served.check_padded_steps(steps, MOST_REQUESTS, MOST_REQUESTS)


@on(EACH_DEVICE)
@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder_keeps_its_requests_apart(window, target):
    q, k, v = target.packed_qkv(50, heads=HEADS, kv_heads=KV_HEADS)
    starts, out = target.offsets([30, 1, 12, 0]), torch.full_like(q, torch.nan)
    step = Step(46, starts, target.indices([0] * 4), target.indices([[0]] * 4))
    Layer(target.dim, 0.2, window=window).encode(q, k, v, step, out)
    options = {"cu_seqlens_q": starts, "scale": 0.2, "sees": window_of(window)}
    ExpectedForward(q[:46], k[:46], v[:46], **options).check({"out": out[:46]})


def test_the_plugin_loads_no_framework_and_no_kernels():
    code = """
import sys, attnkit.vllm
sys.modules["vllm"] = None  # like a vLLM that lacks the registry
attnkit.vllm.register()
print([name for name in ("torch", "tvm_ffi", "attnkit.vllm.backend") if name in sys.modules])
"""
    assert run_python(code) == ["[]"]
