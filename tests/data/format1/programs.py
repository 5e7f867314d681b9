"""What each saved program computes. The files are frozen, so a program here may not change.

A program takes the library, which is attnkit when it is saved and a reference when it is judged,
then the arrays of `draw` that it names. It returns a list of calls' results.
"""

import inspect
import os
from unittest import mock

import torch

HEADS, KV_HEADS, DIM, V_DIM, RANK, ROPE, PAGE = 4, 2, 16, 8, 12, 4, 16
SAVED_SIZES = {"batch": 3, "rows": 10, "keys": 22}
OTHER_SIZES = {"batch": 5, "rows": 18, "keys": 70}
SEEDED = {"dropout_p": 0.25, "seed": 2**40 + 7}


def draw(batch, rows, keys):
    randn, randint, pages = torch.randn, torch.randint, -(-keys // PAGE)

    def offsets(length):
        inner = randint(1, batch * length, (batch - 1,)).sort().values
        return torch.tensor([0, *inner, batch * length], dtype=torch.int32)

    return {
        "q": randn(batch, rows, HEADS, DIM),
        "k": randn(batch, keys, KV_HEADS, DIM),
        "v": randn(batch, keys, KV_HEADS, V_DIM),
        "bias": randn(batch, 1, rows, keys),
        "sinks": randn(HEADS),
        "slopes": torch.rand(HEADS),
        "cu_q": offsets(rows),
        "cu_k": offsets(keys),
        "start": randint(keys // 2, (batch, rows)),
        "end": randint(keys // 2, keys, (batch, rows)),
        "ids": randint(3, (batch, keys)).sort().values,
        "lens": randint(rows, keys - rows + 1, (batch,)),
        "visible": torch.rand(batch, HEADS, rows, keys) < 0.6,
        "blocks": torch.rand(batch, 1, -(-rows // 4), -(-keys // 4)) < 0.6,
        "tree": torch.rand(rows, rows) < 0.6,
        "d_out": randn(batch, rows, HEADS, V_DIM),
        "d_lse": randn(batch, rows, HEADS),
        "outs": randn(3, batch, rows, HEADS, V_DIM),
        "lses": randn(3, batch, rows, HEADS),
        "latent": randn(batch, keys, RANK),
        "w_k": randn(RANK, HEADS, DIM) / RANK**0.5,
        "w_v": randn(RANK, HEADS, V_DIM) / RANK**0.5,
        "q_rope": randn(batch, rows, HEADS, ROPE),
        "k_rope": randn(batch, keys, ROPE),
        "k_own": randn(batch, rows, HEADS, DIM),
        "v_own": randn(batch, rows, HEADS, V_DIM),
        "gate": -torch.rand(batch, rows, HEADS),
        "state": randn(batch, HEADS, DIM, V_DIM),
        "d_state": randn(batch, HEADS, DIM, V_DIM),
        "slots": torch.randperm(batch),
        "k_new": randn(batch, rows, KV_HEADS, DIM),
        "v_new": randn(batch, rows, KV_HEADS, V_DIM),
        "k_pages": randn(batch * pages, PAGE, KV_HEADS, DIM),
        "v_pages": randn(batch * pages, PAGE, KV_HEADS, V_DIM),
        "table": torch.randperm(batch * pages).view(batch, pages).int(),
        "k_fp8": randn(batch, keys, KV_HEADS, DIM).to(torch.float8_e4m3fn),
        "v_fp8": randn(batch, keys, KV_HEADS, V_DIM).to(torch.float8_e4m3fn),
        # Powers of two, so that there is one right way to round what is appended.
        "scales": 2.0 ** -torch.randperm(KV_HEADS),
    }


def inputs(program, sizes):
    arrays = draw(**sizes)
    return [arrays[name] for name in list(inspect.signature(program).parameters)[1:]]


def packed(*arrays):
    return [x.flatten(0, 1) for x in arrays]


def attention(lib, q, k, v, bias, sinks, slopes, cu_q, cu_k):
    modifiers = {"bias": bias, "sinks": sinks, "alibi_slopes": slopes.detach(), "softcap": 3.0}
    return [
        lib.attention(q, k, v),
        lib.attention(q, k, v, causal=True, scale=0.4, **modifiers, return_lse=True),
        lib.attention(*packed(q, k, v), cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, deterministic=True),
    ]


def masks(lib, q, k, v, start, end, ids, lens, visible, blocks, tree):
    m = lib.masks
    each = [
        m.causal(),
        m.causal("top_left"),
        m.window(5, 2),
        m.window(None, -1),
        m.window(3, None, align="top_left"),
        m.ranges(start, end),
        m.row_ends(end),
        m.documents(ids),
        m.prefix_lm(lens),
        m.prefix_lm(19),  # a constant of the program
        m.blocks(blocks, 4),
        visible,
        m.tree(tree),
        (m.documents(ids) & m.window(6)) | (m.ranges(start, end) & m.dense(visible)),
    ]
    return [lib.attention(q, k, v, mask=mask) for mask in each]


def symbolic_mask(lib, q, k, v):
    """A length among the codes, which only a strict export takes."""
    return [lib.attention(q, k, v, mask=lib.masks.window(q.shape[1] // 2))]


def dropout(lib, q, k, v):
    return [lib.attention(q, k, v, **SEEDED), lib.attention(q, k, v, dropout_p=0.5)]


def merge(lib, outs, lses):
    return [lib.merge(outs.unbind(), lses.unbind())]


def mla(lib, q, latent, w_k, w_v, q_rope, k_rope, ids, cu_q, cu_k):
    options = {"q_rope": q_rope, "k_rope": k_rope, "causal": False, "scale": 0.4}
    offsets = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    mask = lib.masks.documents(ids)
    return [
        lib.mla_attention(q, latent, w_k, w_v, **options, mask=mask, return_lse=True),
        lib.mla_attention(*packed(q, latent), w_k, w_v, **offsets, deterministic=True),
    ]


def mla_forms(lib, q, latent, w_k, w_v):
    results = []
    for form in ("fused", "absorbed", "expanded"):
        with mock.patch.dict(os.environ, ATTNKIT_MLA_FORM=form):
            results.append(lib.mla_attention(q, latent, w_k, w_v))
    return results


def linear(lib, q, k_own, v_own, slopes, gate, state, cu_q):
    options = {"slope": slopes, "log_gate": gate, "state": state, "scale": 0.4}
    return [
        lib.linear_attention(q, k_own, v_own, **options),
        lib.linear_attention(*packed(q, k_own, v_own), cu_seqlens=cu_q),
    ]


def attention_backward(lib, d_out, d_lse, q, k, v, bias, sinks, ids):
    options = {"bias": bias, "sinks": sinks, "mask": lib.masks.documents(ids), "scale": 0.4}
    results = lib.attention(q, k, v, **options, return_lse=True)
    return [
        lib.attention_backward(d_out, q, k, v, *results, **options),
        lib.attention_backward(
            d_out, q, k, v, *results, d_lse=d_lse, return_modifier_grads=True, **options
        ),
    ]


def mla_backward(lib, d_out, d_lse, q, latent, w_k, w_v, q_rope, k_rope):
    arrays, options = (q, latent, w_k, w_v), {"q_rope": q_rope, "k_rope": k_rope}
    results = lib.mla_attention(*arrays, **options, return_lse=True)
    return [lib.mla_attention_backward(d_out, *arrays, *results, d_lse=d_lse, **options)]


def linear_backward(lib, d_out, d_state, q, k_own, v_own, slopes, gate, state):
    options = {"slope": slopes, "log_gate": gate, "state": state, "return_gate_grads": True}
    return [lib.linear_attention_backward(d_out, q, k_own, v_own, d_final_state=d_state, **options)]


def cache(lib, q, k, v, lens, sinks, slopes, tree, cu_q):
    options = {"scale": 0.4, "softcap": 3.0, "alibi_slopes": slopes, "sinks": sinks}
    mask = lib.masks.tree(tree)
    return [
        lib.attention_with_cache(q, k, v, lens, **options, return_lse=True),
        lib.attention_with_cache(q, k, v, lens, causal=False, mask=mask, batch_invariant=True),
        lib.attention_with_cache(*packed(q), k, v, lens, cu_seqlens_q=cu_q, causal=False),
        # Today's call refuses a prefix under the default `causal`; a saved one may not.
        lib.attention_with_cache(q, k, v, lens, mask=lib.masks.prefix_lm(lens)),
    ]


def append(lib, q, k, v, k_pages, v_pages, lens, k_new, v_new, table):
    new = {"k": k_new, "v": v_new}
    return [
        lib.attention_with_cache(q, k, v, lens, **new, mask=lib.masks.window(7)),
        lib.attention_with_cache(q, k_pages, v_pages, lens, **new, block_table=table),
    ]


def append_fp8(lib, q, k_fp8, v_fp8, lens, k_new, v_new, scales):
    q, new = q.bfloat16(), {"k": k_new.bfloat16(), "v": v_new.bfloat16()}
    return [
        lib.attention_with_cache(q, k_fp8, v_fp8, lens, k_scale=scales, v_scale=0.25),
        lib.attention_with_cache(q, k_fp8, v_fp8, lens, **new, k_scale=0.25, v_scale=scales),
    ]


def mla_decode(lib, q, k, k_pages, lens, table):
    paged = {"block_table": table, "causal": False, "return_lse": True}
    return [
        lib.mla_decode(q, k[:, :, 0], lens, rank=RANK, scale=0.4),
        lib.mla_decode(q, k_pages[:, :, 0], lens, rank=RANK, scale=0.3, **paged),
    ]


def linear_decode(lib, q, k_own, v_own, state, slots, slopes, gate):
    first, second = ([x[:, at : at + 1] for x in (q, k_own, v_own)] for at in range(2))
    options = {"slope": slopes, "log_gate": gate[:, :1], "scale": 0.4}
    return [
        lib.linear_attention_decode(*first, state, slots, **options),
        lib.linear_attention_decode(*second, state, slots - 1),
    ]


def distributed(lib, q, k_new, v_new, sinks, ids):
    """On one of two ranks. `ids` is cut to the length of the whole sequence."""
    ring, arrays = lib.distributed.ring_attention, (q, k_new, v_new)
    options = {"scale": 0.4, "softcap": 3.0, "sinks": sinks, "window": (6, 2)}
    whole_ids = ids[:, : 2 * SAVED_SIZES["rows"]]
    return [
        ring(*arrays, causal=True, deterministic=True),
        ring(*arrays, **options, document_ids=whole_ids, layout="contiguous", return_lse=True),
        lib.distributed.ulysses_attention(*arrays, causal=True),
    ]


def lightning(lib, q, k_own, v_own, slopes, state):
    """The only caller that keeps the states of blocks."""
    arrays = (x.transpose(1, 2) for x in (q, k_own, v_own))
    return [lib.compat.vllm.lightning_attention(*arrays, slopes, kv_history=state)]


TRAINED = [attention, masks, symbolic_mask, dropout, merge, mla, mla_forms, linear]
WRITING = [append, append_fp8, linear_decode]
UNTRAINED = [attention_backward, mla_backward, linear_backward, lightning, cache, mla_decode]
STATIC = [dropout, lightning, distributed]
# These are also saved after `run_decompositions`, which names written arguments in the file.
DECOMPOSED = [mla, append, linear_decode]
