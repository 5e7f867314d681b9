"""What docs/limits.md says is true."""

import dataclasses
import itertools
import re
from pathlib import Path

import pytest

import attnkit
from processes import run_python
from targets import DTYPES, EACH_DEVICE, on

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"
DIMS = 1, 36, 64, 72, 128, 192, 256, 257, 512, 576, 577

EXPLAINERS = {
    "attention": attnkit.explain,
    "attention_with_cache": lambda q, k, v: attnkit.explain_with_cache(q, k, v, [5]),
    "mla_decode": lambda q, k, v: attnkit.explain_mla_decode(
        q, k[:, :, 0], [5], rank=v.shape[-1], scale=1.0
    ),
    "linear_attention": attnkit.explain_linear,
}


def documented_kernel(column, function, dtype, dim, v_dim):
    table = re.search(r"^\| function.*?\n\n", PAGE.read_text(), re.DOTALL | re.MULTILINE)[0]
    titles, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()
    )
    for row in rows:
        functions, dtypes, dims, *_ = row
        if bounded := re.fullmatch(r"(?:multiples of (\d+) )?up to (\d+)", dims):
            step, widest = map(int, bounded.groups("1"))
            fits = dim % step == v_dim % step == 0 and max(dim, v_dim) <= widest
        else:
            fits = dims == "any" or f"{dim}/{v_dim}" in dims.split(", ")
        if fits and functions in (function, "any") and dtype in dtypes.split(", "):
            return row[titles.index(column)]
    return None


def check_column(target, column, function):
    for dtype, dim, v_dim in itertools.product(DTYPES, DIMS, DIMS):
        if function == "mla_decode" and v_dim > dim:
            continue
        randn = dataclasses.replace(target, dtype_name=dtype).randn
        answer = EXPLAINERS[function](*(randn(1, 70, 1, size) for size in (dim, dim, v_dim)))
        documented = documented_kernel(column, function, dtype, dim, v_dim)
        assert re.match(r"\w+", answer)[0] == documented, (dtype, dim, v_dim)


@on(EACH_DEVICE)
@pytest.mark.parametrize("function", EXPLAINERS)
def test_the_table_of_kernels(target, function, monkeypatch):
    check_column(target, "Hopper" if target.on_gpu else "CPU", function)
    if target.on_gpu:
        monkeypatch.setenv("ATTNKIT_BACKEND", "sm80")
        check_column(target, "other GPUs", function)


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
