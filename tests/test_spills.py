"""No GPU kernel keeps more in local memory than its allowance."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

import attnkit

# Bytes of stack for each thread: spilled registers, and arrays that are indexed at run time.
ALLOWANCE = 64
# A mask's program or the widening of fp8 leaves these two few registers.
CRAMPED = re.compile(r"LatentDecode.*Lb1|Prefill.*Li256ELb1ELb1")
CRAMPED_ALLOWANCE = 96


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
        allowed = CRAMPED_ALLOWANCE if CRAMPED.search(name) else ALLOWANCE
        assert size <= allowed, name
