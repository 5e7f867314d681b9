"""The torchrun example in examples/."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from distributed_world import TIMEOUT

ROOT = Path(__file__).parents[1]
# Port 0 lets the system choose a free one.
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_it_agrees_with_one_process_and_learns(backend):
    ranks = 2 if backend == "gloo" else min(torch.cuda.device_count(), 4)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += [*ON_LOOPBACK, "--rdzv-conf=is_host=1", ROOT / "examples" / "long_context.py"]
    command += ["--tokens=64", "--steps=3", *(["--cpu"] if backend == "gloo" else [])]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), *sys.path]),
    }
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=2 * TIMEOUT.total_seconds())
        finally:
            # Unlike a kill, this lets torchrun end its workers.
            torchrun.terminate()
    assert torchrun.returncode == 0, output
    assert f"{64 * ranks} tokens on {ranks} ranks, over {backend}" in output
    first, _, last = map(float, re.findall(r"step \d: loss (\S+)", output))
    assert last < first
