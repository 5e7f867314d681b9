"""How many threads CPU calls use, and whose."""

import os
from pathlib import Path

from attnkit._library import call_native

_PF_FORKNOEXEC = 0x40


def _began_as_fork() -> bool:
    """Asks the kernel, since a fork may come before attnkit is imported."""
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


# OpenMP waits for ever in a forked child, whose copy of the pool has no threads.
openmp_is_safe = not _began_as_fork()


def _avoid_openmp() -> None:
    global openmp_is_safe
    openmp_is_safe = False


os.register_at_fork(after_in_child=_avoid_openmp)


def set_num_threads(count: int) -> None:
    """Sets how many threads CPU calls use; 0 restores the default.

    By default PyTorch tensors use all of PyTorch's threads. Other arrays use `OMP_NUM_THREADS`, or
    else every core that the process's affinity mask and CPU quota allow.
    """
    call_native("set_num_threads", count=count)


def get_num_threads() -> int:
    """How many threads a call on NumPy arrays uses."""
    return int(call_native("num_threads"))
