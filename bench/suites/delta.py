"""The gated delta rule and KDA against four GPU libraries, or against transformers on a CPU."""

from dataclasses import replace
from functools import partial

from bench.case import Suite, by_device
from bench.linear.compiling import prepare_peers
from bench.linear.decode import linear_step_case
from bench.linear.prefill import Prefill
from bench.linear.problem import LinearShape

QWEN = LinearShape(batch=8, length=8192, heads=16, dim=128, rule="gdn", group=2)
KIMI = LinearShape(batch=8, length=4096, heads=32, dim=128, rule="kda")
OLMO = LinearShape(batch=4, length=4096, heads=30, dim=96, rule="gdn", own_v_dim=192)
# Only FLA takes other dims than 128/128. cuDNN takes no fp16. It and FlashInfer fuse no norm.
ALL = ["fla", "flashinfer", "flashqla", "cudnn"]

GPU_PREFILLS = [
    Prefill(replace(QWEN, length=2048, heads=32, group=1), ALL),
    Prefill(QWEN, ALL),
    Prefill(replace(QWEN, batch=1, length=32768), ALL),
    Prefill(OLMO, ["fla"]),
    Prefill(KIMI, ["fla", "cudnn"]),
    Prefill(replace(KIMI, batch=1, length=32768), ["fla", "cudnn"]),
    Prefill(LinearShape(batch=8, length=4096, heads=32, dim=64, rule="gdn"), ["fla"]),
    Prefill(replace(QWEN, normalize_qk=True), ALL[:-1]),
    Prefill(QWEN, ALL[:-1], dtype="fp16"),
    Prefill(replace(QWEN, batch=1, length=32768, heads=2), ALL),
    Prefill(replace(KIMI, top_rate=16), ["fla", "cudnn"]),
    Prefill(KIMI, ["fla"], dtype="fp16"),
]
GPU = [
    *(row.case for row in GPU_PREFILLS),
    linear_step_case(replace(QWEN, batch=8, length=1), ["fla"]),
    linear_step_case(replace(QWEN, batch=128, length=1), ["fla"]),
    linear_step_case(replace(QWEN, batch=128, length=1), ["fla"], "bf16", v_first=True),
    linear_step_case(replace(QWEN, batch=128, length=4), ["fla"]),
    linear_step_case(replace(KIMI, batch=128, length=1), ["fla"]),
]
CPU = [
    Prefill(replace(QWEN, batch=1, length=2048, heads=4), ["transformers"]).case,
    Prefill(replace(QWEN, batch=1, length=512, normalize_qk=True), ["transformers"]).case,
    Prefill(replace(OLMO, batch=2, length=1024, heads=4), ["transformers"]).case,
    Prefill(replace(KIMI, batch=1, length=1024, heads=4), ["transformers"]).case,
]

DELTA = Suite(
    "delta",
    "The gated delta rule (`gdn`), and KDA with its gate for each channel. Heads and dims are "
    "those of keys, then of values. Keys have unit length unless the call normalizes them, `beta` "
    "is `sigmoid(normal)`, and `log_gate` is `-softplus(normal) * rate`, with rates from 0.001 to "
    "1 over the heads; these two are fp32. The backward makes all five gradients. GB/s count each "
    "array and gradient once, and in a decode `step`, which replays a CUDA graph, each state "
    "twice. States are fp32 unless the row names a pool. `fla` is flash-linear-attention. `cudnn` "
    "is cuDNN's frontend, and `transformers` its models' chunked PyTorch code; their times include "
    "repeating grouped heads. attnkit also writes the final state, and decodes through shuffled "
    "slots.",
    by_device(GPU, CPU),
    prepare=partial(prepare_peers, GPU_PREFILLS),
)
