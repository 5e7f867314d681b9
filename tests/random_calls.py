"""Draws and judges a whole call of each operation: shapes, strides, mask and modifiers.

They draw from the global generators, which the caller seeds.
"""

import random

import torch

import cache_cases
import linear_cases
import mla_cases
from checking import check_attention, random_d_out
from delta_cases import RULES
from dropout_masks import kept_on_the_cpu
from layouts import in_random_layout
from mask_cases import COMBINATIONS, FUNCTIONS, KINDS, Draw
from merge_cases import check_merge, partials
from mla_decode_cases import check_decode

# These have an axis for the batch or the heads, which per-row arrays lack when packed.
NOT_PACKED = {"documents_by_batch", "key_padding", "tree", *FUNCTIONS}


def chance(share):
    return random.random() < share


def any_dim():
    tuned, common = [64, 128, 256], [1, 8, 32, 72, 80, 96, 160, 192, 512, 576]
    return random.choice(random.choice([tuned, tuned, common, range(1, 130), range(1, 577)]))


def any_v_dim(target):
    return any_dim() if chance(0.25) else target.dim


def any_length(target):
    edges = [edge + step for edge in (64, 128, 192, 256) for step in (-1, 0, 1)]
    return random.choice(
        random.choice([range(1, 9), edges, range(1, 900 if target.on_gpu else 200)])
    )


def any_lengths(target, count):
    """The first is not empty."""
    return [any_length(target) * (at == 0 or chance(0.8)) for at in range(count)]


def any_heads():
    kv_heads = random.randint(1, 3)
    return kv_heads * random.choice([1, 1, 2, 3, 7]), kv_heads


def any_mask(draw, unfit=()):
    if chance(0.4) or draw.k_len < 3:
        return {}
    kinds = [make for name, make in (KINDS | COMBINATIONS).items() if name not in unfit]
    case = random.choice(kinds)(draw)
    if chance(0.3):
        other = random.choice(kinds)(draw)
        case = case & other if chance(0.5) else case | other
    return case.options


def any_modifiers(target, batch, heads):
    wide = target.lse_dtype
    offered = {
        "scale": random.choice([-1, 0.5, 1.5]) * target.dim**-0.5,
        "softcap": random.uniform(1, 30),
        "alibi_slopes": target.randn(*(batch, heads)[chance(0.5) :], dtype=wide).abs() / 32,
        "sinks": target.randn(heads, dtype=wide),
    }
    return {name: value for name, value in offered.items() if chance(0.25)}


def any_bias(target, *scores):
    if not chance(0.25):
        return {}
    # A bias that is constant along a row has a gradient of zero, which is only rounding.
    shape = [extent if chance(0.6) else 1 for extent in scores[:3]] + [scores[3]]
    dtype = random.choice([target.dtype, target.lse_dtype])
    return {"bias": in_random_layout(target.randn(*shape, dtype=dtype))}


def check_with_any_layouts(target, q, k, options):
    v = target.randn(*k.shape[:-1], any_v_dim(target))
    q, k, v, d_out = map(in_random_layout, (q, k, v, random_d_out(q, v)))
    d_lse = target.randn(*q.shape[:-1], dtype=target.lse_dtype) if chance(0.3) else None
    flags = {"causal": chance(0.5), "deterministic": chance(0.3)}
    check_attention(q, k, v, d_out=d_out, d_lse=d_lse, **flags, **options)


def batched_attention(target):
    batch, (heads, kv_heads), q_len = random.randint(1, 3), any_heads(), any_length(target)
    k_len = q_len if chance(0.5) else any_length(target)
    q, k, _ = target.qkv(q_len, k_len, batch=batch, heads=heads, kv_heads=kv_heads)
    options = any_mask(Draw(target, q_len, k_len, batch, heads))
    options |= any_modifiers(target, batch, heads) | any_bias(target, batch, heads, q_len, k_len)
    if chance(0.15):
        dropout = {"dropout_p": random.choice([0.125, 0.5]), "seed": random.getrandbits(63)}
        options |= dropout | {"kept": kept_on_the_cpu(q, k, **dropout)}
    check_with_any_layouts(target, q, k, options)


def packed_attention(target):
    count, (heads, kv_heads) = random.randint(1, 3), any_heads()
    q_lens = any_lengths(target, count)
    k_lens = q_lens if chance(0.5) else any_lengths(target, count)
    tokens, longest = (sum(q_lens) + random.randint(0, 2), sum(k_lens)), (max(q_lens), max(k_lens))
    q, k, _ = target.packed_qkv(*tokens, heads=heads, kv_heads=kv_heads)
    options = any_mask(Draw(target, *longest, count, heads, tokens), NOT_PACKED)
    options |= any_modifiers(target, count, heads) | any_bias(target, count, heads, *longest)
    options |= {"cu_seqlens_q": target.offsets(q_lens), "cu_seqlens_k": target.offsets(k_lens)}
    check_with_any_layouts(target, q, k, options)


def cached_attention(target):
    batch, (heads, kv_heads) = random.randint(1, 4), any_heads()
    lengths = [length * random.choice([1, 5]) for length in any_lengths(target, batch)]
    q_len = random.choice([1, 1, 3, any_length(target), any_lengths(target, batch)])
    options = any_modifiers(target, batch, heads)
    if chance(0.3):
        options |= Draw(target, 8, max(lengths)).window().options
    if target.dtype.itemsize == 2 and chance(0.25):
        options |= {"fp8": True, "k_scale": 0.5, "v_scale": target.randn(kv_heads).abs() + 0.25}
    cache_cases.check_cache(
        target,
        lengths,
        q_len,
        append=chance(0.5) or None,
        heads=heads,
        kv_heads=kv_heads,
        v_dim=any_v_dim(target),
        page_size=random.choice([None, 1, 7, 16, 256]),
        layout=random.choice(list(cache_cases.LAYOUTS)),
        index_dtype=random.choice([torch.int32, torch.int64]),
        causal=chance(0.7),
        batch_invariant=chance(0.25),
        **options,
    )


def latent_attention(target):
    batch, heads = random.randint(1, 2), random.randint(1, 5)
    q_len, k_len = any_length(target) + 8, any_length(target) + 8
    rope_dim = random.choice([0, 16, 64])
    sizes = {"rank": random.choice([24, 64, 200]), "rope_dim": rope_dim}
    sizes |= {"dim": min(target.dim + 7, 576 - rope_dim) // 8 * 8, "v_dim": any_v_dim(target)}
    arrays = mla_cases.draw(target, q_len, k_len, batch=batch, heads=heads, **sizes)
    options = any_mask(Draw(target, q_len, k_len, batch, heads))
    arrays = {name: in_random_layout(x) for name, x in arrays.items()}
    mla_cases.check_mla(arrays, causal=chance(0.5), **options)


def latent_decoding(target):
    check_decode(
        target,
        any_lengths(target, random.randint(1, 3)),
        random.choice([1, 1, 2, 5]),
        heads=random.choice([1, 16, 20, 128]),
        rank=random.randint(1, target.dim),
        page_size=random.choice([None, 1, 16, 64]),
        causal=chance(0.7),
    )


def any_linear_sizes(target):
    heads, group = random.randint(1, 3), random.choice([1, 1, 2, 3])
    return {"heads": heads, "group": group, "v_dim": any_v_dim(target)}


def with_any_linear_options(arguments):
    """Also in any layout, and without one of linear attention's two decays."""
    dropped = random.choice(["slope", "log_gate", None]) if "slope" in arguments else None
    options = {"scale": random.choice([1.0, -0.25])}
    if "beta" in arguments:
        # A normalised key of one element is its sign. Its gradient cancels, in the reference too.
        options["normalize_qk"] = chance(0.5) and arguments["k"].shape[-1] > 1
    arrays = {name: x for name, x in arguments.items() if name != dropped}
    strided = {name: in_random_layout(x) for name, x in arrays.items() if x.is_floating_point()}
    return arrays | strided | options


def linear_attention(target):
    lengths = any_lengths(target, random.randint(1, 3))
    sizes = any_linear_sizes(target) | {"batch": random.randint(1, 2), "state": chance(0.6)}
    sizes |= {"lengths": lengths} if chance(0.4) else {}
    arguments = random.choice(RULES).draw(target, sum(lengths), **sizes)
    linear_cases.check_linear(with_any_linear_options(arguments))


def linear_decoding(target):
    slots = random.sample([-1, -1, *range(5)], random.randint(1, 5))
    sizes = any_linear_sizes(target)
    sizes["pool_dtype"] = random.choice([None, None, torch.bfloat16, torch.float16])
    step = random.choice(RULES).draw_step(target, slots, random.choice([1, 1, 2, 5]), **sizes)
    linear_cases.check_step(with_any_linear_options(step))


def merging(target):
    rows = [any_length(target), random.randint(1, 3)][: random.randint(1, 2)]
    parts = partials(target, random.randint(1, 9), *rows, target.dim)
    check_merge(*(list(map(in_random_layout, arrays)) for arrays in parts))


WEIGHTS = {
    batched_attention: 7,
    packed_attention: 3,
    cached_attention: 4,
    latent_attention: 2,
    latent_decoding: 1,
    linear_attention: 4,
    linear_decoding: 2,
    merging: 1,
}
