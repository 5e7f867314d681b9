"""No GPU kernel keeps more in local memory than its allowance."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

import attnkit

# Bytes of stack for each thread: spilled registers, and arrays that are indexed at run time.
ALLOWANCE = 64
CRAMPED = {
    # A mask's program or the widening of fp8 leaves these few registers.
    r"WideDecode.*Lb1ELb0|Prefill.*Li256ELb1ELb1": 96,
    r"WideDecode.*Lb1ELb1": 144,  # with a relay too
    # So do the units of fp16, beside gates for each channel.
    r"(Scan|Span)BlockI6__halfLi128ELb1": 176,
    # ptxas takes 8 bytes more for this one architecture.
    r"^sm_120 .*linear.*16gradients_kernel": 72,
    # And 24 more for this one, in the widest fp32 scan with gates for each channel.
    r"^sm_100 .*ScanTuning\w+PrecisionE2ELb1ELi128ELi128": 120,
    # The 16 warps of a sweep at head dim 256 have 128 registers each, too few for channels' gates.
    r"SweepTuning\w+Lb1ELi256": 600,
    # These fill their registers: portable scans, and the portable backward with any modifiers.
    r"(Scan|Sweep)Tuning|portable\w+BackwardTuningELi128\w+FeaturesE255": 96,
}


def stack_bytes(library):
    files = metadata.files("nvidia-cuda-cuobjdump")
    (tool,) = (file.locate() for file in files if file.name == "cuobjdump")
    report = subprocess.run([tool, "-res-usage", library], capture_output=True, text=True)
    if "does not contain device code" in report.stderr:
        pytest.skip("built without CUDA")
    report.check_returncode()
    return {
        f"{section.split()[0]} {name}": int(size)
        for section in report.stdout.split("arch = ")[1:]
        for name, size in re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", section)
    }


def test_kernels_spill_no_more_than_allowed():
    stacks = stack_bytes(Path(attnkit.__file__).with_name("_native.so"))
    assert len(stacks) > 100
    for name, size in stacks.items():
        cramped = (allowed for kernel, allowed in CRAMPED.items() if re.search(kernel, name))
        assert size <= next(cramped, ALLOWANCE), name
