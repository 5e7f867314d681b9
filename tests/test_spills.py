"""No GPU kernel keeps more in local memory than its allowance."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

import attnkit

# Bytes of stack for each thread: spilled registers, and arrays that are indexed at run time.
ALLOWANCE = 64
# At head dim 256, decoding with options spills its schedule, which the loop over keys never reads.
WIDE_DECODE, WIDE_DECODE_ALLOWANCE = re.compile(r"sm90.*decode_kernel.*Li256ELb0"), 96


def stack_bytes(library):
    files = metadata.files("nvidia-cuda-cuobjdump")
    (tool,) = (file.locate() for file in files if file.name == "cuobjdump")
    report = subprocess.run([tool, "-res-usage", library], capture_output=True, text=True)
    if "does not contain device code" in report.stderr:
        pytest.skip("built without CUDA")
    report.check_returncode()
    kernels = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", report.stdout)
    return {name: int(size) for name, size in kernels}


def test_kernels_spill_no_more_than_allowed():
    stacks = stack_bytes(Path(attnkit.__file__).with_name("_native.so"))
    assert len(stacks) > 100
    for name, size in stacks.items():
        assert size <= (WIDE_DECODE_ALLOWANCE if WIDE_DECODE.search(name) else ALLOWANCE), name
