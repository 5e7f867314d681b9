"""Random partial results, the definition of their merge, and its judge."""

import torch

import attnkit


def partials(target, count, *shape):
    """Some rows of each are empty, and the first row of all of them."""
    outs = [target.randn(*shape) for _ in range(count)]
    lses = [3 * target.randn(*shape[:-1], dtype=target.lse_dtype) for _ in range(count)]
    for out, lse in zip(outs, lses, strict=True):
        empty = target.booleans(0.2, *lse.shape)
        if empty.ndim > 0:
            empty.view(-1)[:1] = True
        out[empty], lse[empty] = 0, -torch.inf
    return outs, lses


def reference_merge(outs, lses):
    outs, lses = torch.stack(outs), torch.stack(lses)
    empty = (lses == -torch.inf).all(0)
    lses = lses.masked_fill(empty, 0)
    weights = lses.softmax(0).masked_fill(empty, 0)
    return (weights[..., None] * outs).sum(0), lses.logsumexp(0).masked_fill(empty, -torch.inf)


def results_and_gradients(merge, outs, lses, upstream):
    leaves = [x.detach().requires_grad_() for x in outs + lses]
    results = merge(leaves[: len(outs)], leaves[len(outs) :])
    return *results, *torch.autograd.grad(results, leaves, upstream)


def check_merge(outs, lses):
    upstream = [torch.randn_like(outs[0]), torch.randn_like(lses[0])]
    got = results_and_gradients(attnkit.merge, outs, lses, upstream)
    wide = ([x.double() for x in arrays] for arrays in (outs, lses, upstream))
    expected = results_and_gradients(reference_merge, *wide)
    noise = 256 * torch.finfo(lses[0].dtype).eps
    for x, exact, like in zip(got, expected, upstream + outs + lses, strict=True):
        assert x.dtype == like.dtype
        rounding = max(torch.finfo(x.dtype).eps, noise)
        torch.testing.assert_close(x.double(), exact, rtol=rounding, atol=noise)
