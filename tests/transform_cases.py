"""Calls of attention as functions of their float arrays, each beside its definition."""

from dataclasses import dataclass

import torch

import attnkit
from dropout_masks import kept_on_the_cpu
from mask_cases import Draw
from reference import reference_attention
from targets import Target

FP64 = Target("cpu", "fp64", 6)


@dataclass
class Case:
    arrays: tuple
    ours: object
    plain: object


def case(q, k, v, trained=None, mask=None, kept=None, **options):
    """Both functions return out and the finite part of lse, as one array."""
    names = "q", "k", "v", *(trained or {})

    def function(attend, **own):
        def call(*arrays):
            out, lse = attend(**dict(zip(names, arrays, strict=True)), **own)
            return torch.cat([out, lse.masked_fill(lse == -torch.inf, 0)[..., None]], -1)

        return call

    plain = {name: x for name, x in options.items() if name != "seed"}
    return Case(
        (q, k, v, *(trained or {}).values()),
        function(attnkit.attention, **options, mask=mask and mask.mask, return_lse=True),
        function(reference_attention, **plain, sees=mask and mask.sees, kept=kept),
    )


def with_dropout(target):
    q, k, v = target.qkv(7, 9)
    dropout = {"dropout_p": 0.3, "seed": 5}
    return case(q, k, v, kept=kept_on_the_cpu(q, k, **dropout), **dropout)


def with_modifiers(target):
    trained = {"bias": target.randn(4, 1, 9), "sinks": target.randn(4)}
    arrays = target.qkv(7, 9, heads=4, kv_heads=2)
    return case(*arrays, trained, softcap=1.5, alibi_slopes=target.randn(4).abs())


def packed(target):
    offsets = {"cu_seqlens_q": target.offsets([3, 0, 5]), "cu_seqlens_k": target.offsets([4, 2, 3])}
    return case(*target.packed_qkv(8, 9), causal=True, **offsets)


CASES = {
    "causal": lambda target: case(*target.qkv(7, 9, heads=4, kv_heads=2), causal=True),
    "masked": lambda target: case(*target.qkv(7, 9), mask=Draw(target, 7, 9).ranges(2)),
    "modified": with_modifiers,
    "dropout": with_dropout,
    "packed": packed,
}


def like(arrays, *leading):
    return tuple(torch.randn(*leading, *x.shape, dtype=x.dtype, device=x.device) for x in arrays)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
