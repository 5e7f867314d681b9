"""Runs attnkit on JAX arrays behind a PyTorch face, so that the suite's judges serve JAX too."""

import inspect
import os

# Test processes share the GPU with one another and with PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest
import torch

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)

WRITTEN = ("k_cache", "v_cache", "states")


def quick_jit(function):
    """For tests whose time is the CPU compiler's. It leaves XLA's own passes as they are."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def to_jax(tree):
    def convert(x):
        if not isinstance(x, torch.Tensor):
            return x
        return jax.numpy.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format))

    return jax.tree.map(convert, tree)


def to_torch(tree):
    copies = jax.tree.map(lambda x: torch.from_dlpack(x.block_until_ready()).clone(), tree)
    # JAX would reuse the memory without waiting for PyTorch's stream.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return copies


class _ThroughJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *trained):
        results, ctx.pull_back = jax.vjp(function, *to_jax(trained))
        return to_torch(results)

    @staticmethod
    def backward(ctx, *upstream):
        return None, *to_torch(ctx.pull_back(to_jax(upstream)))


def through_jax(function):
    """Every array is an argument of a jitted function. Written arrays are copied back."""

    def call(*positional, **keywords):
        leaves, tree = jax.tree.flatten((positional, keywords))
        arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        trained = {at: x for at, x in arrays.items() if x.requires_grad}
        fixed = to_jax({at: x for at, x in arrays.items() if at not in trained})

        @jax.jit
        def traced(by_place):
            positional, keywords = tree.unflatten(by_place.get(*x) for x in enumerate(leaves))
            return tuple(jax.tree.leaves(function(*positional, **keywords)))

        def of_trained(*values):
            return traced(fixed | dict(zip(trained, values, strict=True)))

        if trained:
            results = list(_ThroughJax.apply(of_trained, *trained.values()))
        else:
            results = list(to_torch(of_trained()))
        given = inspect.signature(function).bind(*positional, **keywords).arguments
        for name in reversed(WRITTEN):
            if name in given and "k" in given:
                given[name].copy_(results.pop())
        return tuple(results) if len(results) > 1 else results[0]

    return call
