"""What a call takes of the GPU's memory."""

import torch


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
