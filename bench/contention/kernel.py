"""Compiles and launches a small CUDA kernel with only NVRTC, which PyTorch has, and the driver."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

_MOST_SHARED_BYTES_OF_DEVICE = 97  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_MOST_SHARED_BYTES_OF_KERNEL = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def _call(library: ctypes.CDLL, function: str, *arguments: Any) -> None:
    if status := getattr(library, function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")


def cubin_of(source: str, capability: tuple[int, int]) -> bytes:
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    program, size = c_void_p(), c_size_t()
    options = (c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability)
    _call(nvrtc, "nvrtcCreateProgram", byref(program), source.encode(), None, 0, None, None)
    try:
        _call(nvrtc, "nvrtcCompileProgram", program, len(options), options)
        _call(nvrtc, "nvrtcGetCUBINSize", program, byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        _call(nvrtc, "nvrtcGetCUBIN", program, cubin)
    finally:
        _call(nvrtc, "nvrtcDestroyProgram", byref(program))
    return cubin.raw


class WholeSmKernel:
    """Each block is one thread that takes all of an SM's shared memory, so no other block fits."""

    def __init__(self, source: str, name: str) -> None:
        self._cubin = cubin_of(source, torch.cuda.get_device_capability())
        self._driver = driver = ctypes.CDLL("libcuda.so.1")
        self._function, self._shared = function, shared = c_void_p(), c_int()
        module, device = c_void_p(), c_int()
        torch.cuda.synchronize()  # It makes PyTorch's context the current one.
        _call(driver, "cuCtxGetDevice", byref(device))
        _call(driver, "cuDeviceGetAttribute", byref(shared), _MOST_SHARED_BYTES_OF_DEVICE, device)
        _call(driver, "cuModuleLoadData", byref(module), self._cubin)
        _call(driver, "cuModuleGetFunction", byref(function), module, name.encode())
        _call(driver, "cuFuncSetAttribute", function, _MOST_SHARED_BYTES_OF_KERNEL, shared)

    def launch(self, blocks: int, stream: torch.cuda.Stream, *arguments: int) -> None:
        """Each argument has 64 bits."""
        values = [c_uint64(argument) for argument in arguments]
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (blocks, 1, 1, 1, 1, 1, self._shared)
        queue = c_void_p(stream.cuda_stream)
        _call(self._driver, "cuLaunchKernel", self._function, *shape, queue, addresses, None)
