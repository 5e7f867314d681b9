"""GPU arrays beside unmapped addresses. Under a caching allocator, a stray access seldom faults."""

import contextlib
import ctypes
from ctypes import byref, c_int, c_uint64
from types import SimpleNamespace

import torch

PAGE = 2 << 20
FENCE = 1 << 30
PINNED = ON_DEVICE = 1
READ_AND_WRITE = 3


def _driver(function, *arguments):
    wide = (c_uint64(x) if isinstance(x, int) else x for x in arguments)
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*wide) == 0, function


@contextlib.contextmanager
def _fenced_bytes(size):
    device = torch.cuda.current_device()
    reserved, handle = c_uint64(), c_uint64()
    with contextlib.ExitStack() as undo:
        _driver("cuMemAddressReserve", byref(reserved), size + 2 * FENCE, 0, 0, 0)
        undo.callback(_driver, "cuMemAddressFree", reserved, size + 2 * FENCE)
        _driver("cuMemCreate", byref(handle), size, (c_int * 8)(PINNED, 0, ON_DEVICE, device), 0)
        undo.callback(_driver, "cuMemRelease", handle)
        start = reserved.value + FENCE
        _driver("cuMemMap", start, size, 0, handle, 0)
        undo.callback(_driver, "cuMemUnmap", start, size)
        _driver("cuMemSetAccess", start, size, (c_int * 3)(ON_DEVICE, device, READ_AND_WRITE), 1)
        undo.callback(torch.cuda.synchronize)
        interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
        yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


@contextlib.contextmanager
def fences(side):
    """Gives a function that copies a dense array to just "after" or "before" a fence."""
    with contextlib.ExitStack() as mappings:

        def fenced(array):
            size = array.nbytes
            memory = mappings.enter_context(_fenced_bytes((size // PAGE + 1) * PAGE))
            own = memory[:size] if side == "after" else memory[len(memory) - size :]
            return own.view(array.dtype).as_strided(array.shape, array.stride()).copy_(array)

        yield fenced
