"""What docs/limits.md says is true."""

import dataclasses

import pytest

import attnkit
from processes import run_python
from targets import DTYPES, EACH_DEVICE, ONE_CPU, ONE_GPU, on

EXPLAINERS = {
    "attention": attnkit.explain,
    "attention_with_cache": lambda q, k, v: attnkit.explain_with_cache(q, k, v, [5]),
    "mla_decode": lambda q, k, v: attnkit.explain_mla_decode(
        q, k[:, :, 0], [5], rank=v.shape[-1], scale=1.0
    ),
    "linear_attention": attnkit.explain_linear,
    "delta_attention": lambda q, k, v: attnkit.explain_delta(q, k, v, v[..., 0]),
}


@on(ONE_GPU)
@pytest.mark.parametrize(
    ("function", "dtype", "dims", "on_hopper", "elsewhere"),
    [
        ("attention", "bf16", (72, 256), "sm90", "sm80"),
        ("attention", "fp32", (36, 256), "sm80", "sm80"),
        ("attention", "fp16", (36, 64), "general", "general"),
        ("attention", "bf16", (576, 1), "general", "general"),
        ("attention", "bf16", (512, 512), "sm90 wide", "general"),
        ("attention", "fp16", (576, 512), "sm90 wide", "general"),
        ("attention", "bf16", (64, 577), "unsupported", "unsupported"),
        ("attention", "fp64", (64, 64), "unsupported", "unsupported"),
        ("attention_with_cache", "fp16", (192, 128), "sm90 prefill", "sm80 prefill"),
        ("attention_with_cache", "fp32", (64, 64), "general decode", "general decode"),
        ("attention_with_cache", "bf16", (577, 64), "unsupported", "unsupported"),
        ("mla_decode", "bf16", (576, 512), "sm90 latent decode", "sm80 decode"),
        ("mla_decode", "bf16", (512, 256), "sm90 latent decode", "sm80 decode"),
        ("linear_attention", "bf16", (64, 128), "sm90", "sm80"),
        ("linear_attention", "bf16", (72, 200), "sm90", "sm80"),
        ("linear_attention", "bf16", (136, 128), "sm80", "sm80"),
        ("linear_attention", "bf16", (264, 128), "general", "general"),
        ("delta_attention", "fp16", (96, 192), "sm90", "sm80"),
        ("delta_attention", "bf16", (128, 36), "sm80", "sm80"),
        ("delta_attention", "fp32", (128, 128), "sm80", "sm80"),
    ],
)
def test_a_call_takes_the_first_kernel_that_fits(
    target, function, dtype, dims, on_hopper, elsewhere, monkeypatch
):
    randn = dataclasses.replace(target, dtype_name=dtype).randn
    arrays = [randn(1, 70, 1, size) for size in (dims[0], *dims)]
    expected = on_hopper if target.on_hopper else elsewhere
    assert EXPLAINERS[function](*arrays).partition(":")[0] == expected
    monkeypatch.setenv("ATTNKIT_BACKEND", "sm80")
    assert EXPLAINERS[function](*arrays).partition(":")[0] == elsewhere


@on(ONE_CPU)
@pytest.mark.parametrize("function", EXPLAINERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cpu_takes_every_call(target, function, dtype):
    randn = dataclasses.replace(target, dtype_name=dtype).randn
    assert EXPLAINERS[function](*(randn(1, 70, 1, n) for n in (577, 577, 3))).startswith("cpu")


@on(EACH_DEVICE)
@pytest.mark.parametrize("function", ["attention", "attention_with_cache", "linear_attention"])
@pytest.mark.parametrize("axis", range(3))
def test_an_axis_beyond_the_limit_is_refused(target, function, axis):
    x = target.randn(1, 1, 1, 1).expand([2**29 + 1 if at == axis else 1 for at in range(4)])
    with pytest.raises(ValueError, match=f"expected .*{2**29}"):
        EXPLAINERS[function](x, x, x)


@on(EACH_DEVICE)
def test_a_block_table_beyond_the_limit_is_refused(target):
    q, pages, _ = target.qkv(1, 16, batch=1)
    table = target.indices([[0]]).expand(1, 2**25 + 1)
    with pytest.raises(ValueError, match=f"block_table: expected at most {2**29} tokens"):
        attnkit.attention_with_cache(q, pages, pages, [3], block_table=table)


RUNS_OUT = """
import resource, attnkit, numpy as np
q, k = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 2**21, 1, 1), np.float32)
out, lse = attnkit.attention(q, k, k, return_lse=True)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, -1))
try:
    attnkit.attention_backward(out, q, k, k, out, lse)
except MemoryError as error:
    print(error)
print(attnkit.attention(q, k, 2 * k).item())
"""


def test_running_out_of_memory_raises_and_leaves_the_library_usable():
    assert " ".join(run_python(RUNS_OUT)) == "attnkit ran out of host memory 2.0"
