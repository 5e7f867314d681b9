"""The GPU memory that a pass needs while it runs."""

import gc

import torch

from bench.case import Trial
from bench.contest import failure
from bench.passes import Function, Inputs
from bench.results import Measurement

MEBIBYTE = 1 << 20


def peak_memory(
    trial: Trial, inputs: Inputs, function: Function, stage: str, warm_up: bool = False
) -> Measurement:
    """The peak beyond the output and the gradients. It includes what a forward saved."""
    try:
        if warm_up:
            inputs.pass_of(function, stage).run()
        gc.collect()  # older arrays that were freed during the pass would hide part of its peak
        torch.cuda.synchronize(trial.device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = inputs.pass_of(function, stage).results()
    except Exception as error:
        return failure(error, trial)
    returned = inputs.d_out.nbytes + sum(x.nbytes for name, x in results.items() if name != "out")
    return Measurement(mebibytes=(torch.cuda.max_memory_allocated() - before - returned) / MEBIBYTE)
