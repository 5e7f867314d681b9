"""Fills the memory that a call is about to get with NaN, so that nothing relies on zeros."""

import contextlib
import ctypes
import os
from unittest import mock

import torch

from attnkit._torch.eager import EagerTorchFramework

ALL_ONES = 0xFF  # NaN in every float format, and -1 in every integer
MIB = 1 << 20
M_PERTURB = -6


def _poison(tensor):
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    else:
        tensor.view(torch.uint8).fill_(ALL_ONES)
    return tensor


def change_outputs(monkeypatch, change):
    """Passes each array that attnkit allocates through `change`."""

    def each(made):
        if isinstance(made, tuple):
            return tuple(map(each, made))
        return None if made is None else change(made)

    def changed(allocate):
        return lambda *arguments: each(allocate(*arguments))

    for name in ("empty", "empty_out_and_lse", "empty_like", "empty_bytes"):
        allocate = getattr(EagerTorchFramework, name)
        monkeypatch.setattr(EagerTorchFramework, name, changed(allocate))


def poison_outputs(monkeypatch):
    change_outputs(monkeypatch, _poison)


def _poison_cached_gpu_blocks():
    stream = torch.cuda.current_stream().cuda_stream
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] != stream or any(segment.get("segment_pool_id", ())):
            continue
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                # The small pool serves only requests of up to 1 MiB.
                first = min(block["size"], MIB) if segment["segment_type"] == "small" else None
                sizes += [block["size"]] if first is None else [first, block["size"] - first]
    held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes)[::-1]]
    for block in held:
        block.fill_(ALL_ONES)


@contextlib.contextmanager
def poisoned_scratch(device):
    if device.type == "cuda":
        _poison_cached_gpu_blocks()
        yield
        return
    # glibc fills each new allocation with the complement of this setting's low byte.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(M_PERTURB, 0x100)
    try:
        with mock.patch.dict(os.environ, ATTNKIT_KEEP_SCRATCH="0"):
            yield
    finally:
        mallopt(M_PERTURB, 0)
