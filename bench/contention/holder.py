"""Takes SMs away from the current stream, as a collective does during training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bench.contention.kernel import WholeSmKernel

HELD_SMS = 8
# The kernel ends by itself after this long, whatever becomes of the host or of other kernels.
LIMIT_S = 1.0

SOURCE = r"""
__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// A block's entry of `sms` is its SM while it holds it, and -1 before and after.
extern "C" __global__ void hold(volatile int* sms, const volatile int* released,
                                unsigned long long limit_ns) {
  const unsigned long long start = now_ns();
  int sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  sms[blockIdx.x] = sm;
  __threadfence_system();
  while (!*released && now_ns() - start < limit_ns) __nanosleep(10000);
  sms[blockIdx.x] = -1;
}
"""


class Holder:
    def __init__(self, device: torch.device) -> None:
        self._sms = torch.full((HELD_SMS,), -1, dtype=torch.int32, device=device)
        self._released = torch.ones(1, dtype=torch.int32, device=device)
        self._kernel = WholeSmKernel(SOURCE, "hold")
        self._stream = torch.cuda.Stream(device, priority=-1)

    def _held(self) -> set[int]:
        return set(self._sms.tolist()) - {-1}

    @contextmanager
    def holding(self) -> Iterator[set[int]]:
        """Gives the SMs that are taken. Inside, nothing may wait for the whole device."""
        self._released.fill_(0)
        torch.cuda.synchronize()
        pointers = self._sms.data_ptr(), self._released.data_ptr()
        self._kernel.launch(HELD_SMS, self._stream, *pointers, int(LIMIT_S * 1e9))
        try:
            deadline = time.monotonic() + LIMIT_S
            while len(held := self._held()) < HELD_SMS:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"could not take {HELD_SMS} SMs at once")
            yield held
            if self._held() != held:
                raise RuntimeError(f"did not end within the {LIMIT_S:g} s for which SMs are held")
        finally:
            self._released.fill_(1)
            torch.cuda.synchronize()
