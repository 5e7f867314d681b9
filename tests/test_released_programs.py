"""Format 1: programs that release 0.1.0 saved with torch.export load, and give the right results.

Users hold such files. If a test here fails, mend the library and leave tests/data/format1 alone.
"""

import io
import json
import re
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import attnkit.torch_ops  # noqa: F401
from data.format1 import programs
from distributed_world import among
from dropout_masks import kept_on_the_cpu
from linear_reference import recurrence, reference_linear
from merge_cases import reference_merge
from mla_cases import reference_mla
from reference import reference_attention

DATA = Path(__file__).parent / "data" / "format1"
with zipfile.ZipFile(DATA / "programs.zip") as archive:
    FILES = {name: archive.read(name) for name in archive.namelist()}
SCHEMAS = json.loads((DATA / "schemas.json").read_text())


class Sees:
    """A mask as a function of a `reference.Grid`."""

    def __init__(self, sees):
        self.sees = sees

    def __and__(self, other):
        return Sees(lambda g: self.sees(g) & other.sees(g))

    def __or__(self, other):
        return Sees(lambda g: self.sees(g) | other.sees(g))

    @staticmethod
    def window(left, right=0, align="bottom_right"):
        low, high = (torch.inf if x is None else x for x in (left, right))

        def sees(g):
            ahead = g.j - (g.i if align == "top_left" else g.p)
            return (-low <= ahead) & (ahead <= high)

        return Sees(sees)

    @staticmethod
    def causal(align="bottom_right"):
        return Sees.window(None, 0, align)

    @staticmethod
    def ranges(start, end):
        return Sees(lambda g: g.per_row(start) <= g.j) & Sees.row_ends(end)

    @staticmethod
    def row_ends(end):
        return Sees(lambda g: g.j < g.per_row(end))

    @staticmethod
    def documents(ids):
        return Sees(lambda g: ids[g.b, g.p] == ids[g.b, g.j])

    @staticmethod
    def prefix_lm(lengths):
        return Sees(lambda g: g.j < torch.as_tensor(lengths).view(-1, 1, 1, 1)) | Sees.causal()

    @staticmethod
    def blocks(visible, block_size):
        return Sees(lambda g: g.read(visible, block_size))

    @staticmethod
    def dense(visible):
        return Sees.blocks(visible, 1)

    @staticmethod
    def tree(visible):
        def sees(g):
            n = g.j - (g.p - g.i)
            return (n < 0) | visible[g.i, n.clamp(0, len(visible) - 1)]

        return Sees(sees)


def softmax_call(reference, *arrays, mask=None, return_lse=False, deterministic=False, **options):
    mask = Sees.dense(mask) if torch.is_tensor(mask) else mask
    results = reference(*arrays, sees=mask and mask.sees, **options)
    return results if return_lse else results[0]


def gradients(function, arrays, upstream):
    leaves = [x.detach().requires_grad_() for x in arrays]
    results = function(*leaves)
    loss = sum((x * d).sum() for x, d in zip(results, upstream, strict=True) if d is not None)
    return torch.autograd.grad(loss, leaves)


def used(cache, lens, block_table):
    """The indices of the sequences' tokens in a cache, packed, and their offsets."""
    sequence = torch.repeat_interleave(lens)
    offsets = torch.nn.functional.pad(lens.cumsum(0), (1, 0))
    token, page = torch.arange(len(sequence)) - offsets[sequence], cache.shape[1]
    if block_table is None:
        return (sequence, token), offsets
    return (block_table[sequence, token // page], token % page), offsets


class Reference:
    """What `programs` calls of attnkit, from the fp64 references."""

    masks = Sees
    merge = staticmethod(reference_merge)
    mla_attention = partial(softmax_call, reference_mla).__call__
    linear_attention = partial(reference_linear, recurrence).__call__

    def __init__(self):
        self.distributed = self
        self.compat = SimpleNamespace(vllm=self)

    def attention(self, q, k, v, seed=None, **options):
        if "dropout_p" in options:
            if seed is None:
                seed = int(torch.randint(2**63 - 1, (1,)))  # as the saved graph draws it
            # A program keeps its seed. What that seed drops may change between releases.
            options["kept"] = kept_on_the_cpu(q, k, dropout_p=options["dropout_p"], seed=seed)
        return softmax_call(reference_attention, q, k, v, **options)

    def attention_backward(
        self, d_out, q, k, v, out, lse, bias, sinks, d_lse=None, return_modifier_grads=False, **rest
    ):
        def forward(q, k, v, bias, sinks):
            return self.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **rest)

        found = gradients(forward, (q, k, v, bias, sinks), (d_out, d_lse))
        return found if return_modifier_grads else found[:3]

    def mla_attention_backward(self, d_out, *arrays, d_lse, q_rope, k_rope):
        return gradients(reference_mla, (*arrays[:4], q_rope, k_rope), (d_out, d_lse))

    def linear_attention_backward(self, d_out, *qkv, d_final_state, slope, log_gate, state, **_):
        arrays = *qkv, slope, log_gate, state
        *d_qkv, d_slope, d_gate, d_state = gradients(
            self.linear_attention, arrays, (d_out, d_final_state)
        )
        return *d_qkv, d_state, d_slope, d_gate

    def lightning_attention(self, q, k, v, slope, kv_history):
        arrays = (x.transpose(1, 2) for x in (q, k, v))
        out, final = self.linear_attention(*arrays, slope=slope, state=kv_history)
        return out.transpose(1, 2), torch.stack([kv_history, final], 2)

    def attention_with_cache(
        self, q, k_cache, v_cache, lens, k=None, v=None, block_table=None, causal=True,
        k_scale=1.0, v_scale=1.0, cu_seqlens_q=None, batch_invariant=False, **options,
    ):  # fmt: skip
        at, offsets = used(k_cache, lens if k is None else lens + k.shape[1], block_table)
        tokens = []
        for cache, new, scale in ((k_cache, k, k_scale), (v_cache, v, v_scale)):
            scale = torch.as_tensor(scale).view(-1, 1)
            if new is not None:
                last = offsets[1:, None] + torch.arange(-new.shape[1], 0)
                cache[at[0][last], at[1][last]] = (new / scale).to(cache.dtype)
            tokens.append(cache.double()[at] * scale)
        options |= {"causal": causal, "cu_seqlens_k": offsets}
        if cu_seqlens_q is not None:
            return self.attention(q, *tokens, cu_seqlens_q=cu_seqlens_q, **options)
        rows = torch.arange(len(q) + 1) * q.shape[1]
        results = self.attention(q.double().flatten(0, 1), *tokens, cu_seqlens_q=rows, **options)
        return [x.unflatten(0, q.shape[:2]) for x in tree_leaves(results)]

    def mla_decode(self, q, cache, lens, rank, **options):
        keys = cache[:, :, None]
        return self.attention_with_cache(q, keys, keys[..., :rank], lens, **options)

    def linear_attention_decode(self, q, k, v, states, slots, **options):
        out, final = self.linear_attention(q, k, v, state=states[slots], **options)
        states[slots[slots >= 0]] = final[slots >= 0]
        return out * (slots >= 0).view(-1, 1, 1, 1)

    def ring_attention(
        self, *arrays, layout="zigzag", window=(None, None), document_ids=None, **options
    ):
        """Takes and gives both ranks' tokens, the first's before the second's."""
        chunks = torch.arange(arrays[0].shape[1]).view(4, -1)
        held = (chunks[[0, 3, 1, 2]] if layout == "zigzag" else chunks).flatten()
        mask = Sees.window(*window)
        if document_ids is not None:
            mask &= Sees.documents(document_ids)
        results = self.attention(*(x[:, held.argsort()] for x in arrays), mask=mask, **options)
        return [x[:, held] for x in tree_leaves(results)]

    ulysses_attention = ring_attention


def load(name):
    return torch.export.load(io.BytesIO(FILES[f"{name}.pt2"])).module()


def copies(arrays, dtype, trained):
    return [
        x.to(dtype, copy=True).requires_grad_(trained) if x.dtype == torch.float32 else x.clone()
        for x in arrays
    ]


def outcome(function, arrays, seed):
    """The results, then the inputs as the call left them, then their gradients."""
    torch.manual_seed(seed)
    results = tree_leaves(function(*arrays))
    found = ()
    if leaves := [x for x in arrays if x.requires_grad]:
        # This loss gives each element its own upstream gradient, however results are sharded.
        loss = sum(x.nan_to_num(neginf=0).sin().sum() for x in results)
        found = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [x.detach() for x in (*results, *arrays, *found)]


def assert_agree(got, expected):
    for at, (x, exact) in enumerate(zip(got, expected, strict=True)):
        tolerance = 3e-2 if x.dtype == torch.bfloat16 else 2e-4
        largest = float(exact.double().nan_to_num(neginf=0).abs().max())
        torch.testing.assert_close(
            x.double(), exact.double(), rtol=0, atol=tolerance * largest, msg=f"{at}: {{}}".format
        )


@pytest.mark.parametrize(
    "name", [name[:-4] for name in FILES if name.endswith(".pt2") and name != "distributed.pt2"]
)
def test_a_saved_program_gives_the_right_results(name, seed):
    program, loaded = getattr(programs, name.removesuffix("_decomposed")), load(name)
    trained = program in programs.TRAINED
    for sizes in [programs.SAVED_SIZES] + [programs.OTHER_SIZES] * (program not in programs.STATIC):
        arrays = programs.inputs(program, sizes)
        got = outcome(loaded, copies(arrays, torch.float32, trained), seed)
        wide = copies(arrays, torch.float64, trained)
        assert_agree(got, outcome(partial(program, Reference()), wide, seed))


def run_on_a_rank(arrays):
    shards = [x.chunk(2, 1)[torch.distributed.get_rank()] for x in arrays[:3]]
    return outcome(load("distributed"), copies(shards + arrays[3:], torch.float32, True), 0)


@among(2)
def test_a_saved_program_runs_on_two_ranks(world):
    first, second = (programs.inputs(programs.distributed, programs.SAVED_SIZES) for _ in range(2))
    arrays = [torch.cat(pair, 1) for pair in zip(first[:3], second[:3], strict=True)] + first[3:]
    wide = copies(arrays, torch.float64, True)
    *sharded, d_sinks = outcome(partial(programs.distributed, Reference()), wide, 0)
    ranks = world.run(run_on_a_rank, arrays)
    for rank, got in enumerate(ranks):
        pairs = zip(got[:-1], sharded, strict=True)
        assert_agree(got[:-1], [y if x.shape == y.shape else y.chunk(2, 1)[rank] for x, y in pairs])
    assert_agree([sum(got[-1] for got in ranks)], [d_sinks])


def described(arguments):
    """Files name each argument, so a new name breaks them as a new type does."""
    return [
        (x.name, str(x.real_type), x.kwarg_only, bool(x.alias_info and x.alias_info.is_write))
        for x in arguments
    ]


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: re.split("::|[(]", text)[1])
def test_an_operator_only_gains_last_arguments_with_defaults(text):
    released = torch._C.parse_schema(text)
    today = getattr(torch.ops.attnkit, released.name.removeprefix("attnkit::")).default._schema
    count = len(released.arguments)
    assert described(today.arguments[:count]) == described(released.arguments)
    assert all(x.has_default_value() for x in today.arguments[count:])
    assert described(today.returns) == described(released.returns)


def test_the_programs_call_every_operator():
    called = re.findall(rb"torch\.ops\.attnkit\.(\w+)\.default", b"".join(FILES.values()))
    released = {re.split("::|[(]", text)[1] for text in SCHEMAS}
    reached_by_autograd_alone = {"merge_backward", "ring_attention_backward"}
    assert released - {x.decode() for x in called} == reached_by_autograd_alone
