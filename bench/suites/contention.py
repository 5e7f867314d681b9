"""How much each family of kernels slows down when another kernel holds some of the SMs."""

from dataclasses import replace

from bench.attention import patterns
from bench.attention.cases import attention_case
from bench.attention.problem import Shape
from bench.cache.cases import step_case
from bench.cache.serving import serve_case
from bench.case import FORWARD, Case, Suite, by_device
from bench.contention.cases import contended
from bench.contention.holder import HELD_SMS
from bench.mla.decode import latent_step_case
from bench.sparse.cases import sparse_case
from bench.suites import cache, delta, linear, serve, sparse, wide


def beside_cudnn(label: str, shape: Shape) -> Case:
    return contended(label, attention_case(patterns.dense(shape), peers=["cudnn"]))


GPU = [
    *(
        beside_cudnn("dense", Shape(4, 4096, 4096, 2048 // dim, 2048 // dim, dim, causal))
        for dim in (64, 128, 256)
        for causal in (False, True)
    ),
    beside_cudnn("short", Shape(256, 197, 197, 12, 12, 64)),
    beside_cudnn("short", Shape(4096, 16, 16, 8, 8, 64)),
    contended("wide", attention_case(patterns.dense(wide.causal(1, 8192, 16, 2)), peers=[])),
    contended("paged", serve_case("prefill", "prefill 8192", serve.PREFILL)),
    contended("decode", step_case(cache.BATCHED, ["cudnn"])),
    contended("latent", latent_step_case(batch=128, length=4096, heads=16)),
    contended("latent", latent_step_case(batch=128, length=4096, heads=128)),
    contended("latent", latent_step_case(batch=77, length=6016, heads=128)),
    contended("latent", latent_step_case(batch=4, length=32768, heads=16)),
    contended("sparse", sparse_case(sparse.latents(64), "latents"), FORWARD),
    contended("linear", replace(linear.GPU_PREFILLS[0], peers=()).case),
    contended("delta", replace(delta.GPU_PREFILLS[0], peers=()).case),
]

CONTENTION = Suite(
    "contention",
    f"Rows of other suites, timed `alone` and while {HELD_SMS} SMs are `held` by a kernel on "
    "another stream, as NCCL holds them in training. That kernel takes all of their shared memory, "
    "so no other block runs there, and it lasts from before a round's first call until after its "
    "last. `slowdown` is the second time over the first. Both are medians of calls between CUDA "
    "events with L2 flushed, without do_bench, which would wait for the other kernel. Results are "
    "checked alone.",
    by_device(GPU, cpu=[]),
)
