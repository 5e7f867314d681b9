"""What FlashAttention-3's arguments mean for one sequence, in the terms of the reference."""

import torch

from targets import ONE_GPU, Target

FP64 = [Target("cpu", "fp64", 12)]
TARGETS = FP64 + ONE_GPU
NARROW = [Target("cpu", "bf16", 32), *ONE_GPU]


def meaning(call):
    left, right = (999 if bound < 0 else bound for bound in call.get("window_size", (-1, -1)))
    chunk = call.get("attention_chunk")

    def sees(at):
        near = (at.j >= at.p - left) & (at.j <= at.p + (0 if call.get("causal") else right))
        return near & (at.j // chunk == at.p // chunk) if chunk else near

    return {"sees": sees, "scale": call.get("softmax_scale"), "softcap": call.get("softcap")}


def descaled(call, name, b, array):
    """`[tokens, heads, dim]` of sequence `b`, in fp64 and times its factors."""
    if f"{name}_descale" not in call:
        return array.double()
    factors = call[f"{name}_descale"][b].double()
    return array.double() * factors.repeat_interleave(array.shape[1] // len(factors))[:, None]


def descales(target, batch, kv_heads):
    """Powers of two, so that the products are the same in any dtype."""
    factors = 2.0 ** target.randint(-2, 2, 3, batch, kv_heads)
    return dict(zip(("q_descale", "k_descale", "v_descale"), factors, strict=True))


def to_fp8(call, *names):
    return call | {name: call[name].to(torch.float8_e4m3fn) for name in names}


def part(array, offsets, b):
    """Sequence `b` of an array that is packed or, without offsets, batched."""
    return array[b] if offsets is None else array[offsets[b] : offsets[b + 1]]
