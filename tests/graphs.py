"""Running attention on side streams and in CUDA graphs."""

import contextlib

import torch

import attnkit


def differentiated(q, k, v, d_out, **options):
    """As `checking.run_attention`, but with nothing that a capture forbids."""
    leaves = [array.detach().requires_grad_() for array in (q, k, v)]
    out, lse = attnkit.attention(*leaves, return_lse=True, **options)
    d_q, d_k, d_v = torch.autograd.grad(out, leaves, d_out)
    return {"out": out.detach(), "lse": lse.detach(), "d_q": d_q, "d_k": d_k, "d_v": d_v}


@contextlib.contextmanager
def busy_stream():
    """A side stream with work queued, so that anything sent to another stream overtakes it."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        yield
    torch.cuda.synchronize()


def capture(function):
    """Returns the graph and the results that each replay rewrites. A host wait fails a capture."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results
