"""An append to a slot that the call uses for another key, and a linear slot that is named twice.

They raise where the values are on the host. On a GPU the writers give NaN and write nothing.
"""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import attnkit
from attnkit import masks
from graphs import capture
from linear_cases import check_step, draw_step
from poison import poisoned_scratch
from targets import EACH_DEVICE, ONE_GENERAL, ONE_GPU, on

OWN_SLOT = "block_table: expected each new token to have a slot of its own"
# Each mask, and whether the query at position p sees key j.
MASKS = {
    "causal": (None, lambda p, j: j <= p),
    "window": (masks.window(3), lambda p, j: p - 3 <= j <= p),
    "window and sink": (
        masks.window(2) | masks.window(None, -9),
        lambda p, j: p - 2 <= j <= p or j <= p - 9,
    ),
}
# A GPU searches a small table directly, and a large one by way of claims on its pages.
WIDTHS = [8, 20_000]
ON_HOST = {
    "list": lambda x: x.tolist(),
    "numpy": lambda x: x.cpu().numpy(),
    "cpu": lambda x: x.cpu(),
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)


class Step:
    """A call on a pool of pages, judged slot by slot. A list for `new` packs the sequences."""

    def __init__(self, target, lengths, rows, new=1, mask="causal", width=8, page_size=4):
        self.target, self.lengths, self.page_size = target, lengths, page_size
        self.rows = [row + [0] * (8 - len(row)) for row in rows]
        self.new = [new] * len(rows) if isinstance(new, int) else new
        tokens = (len(rows), new) if isinstance(new, int) else (sum(new),)
        table = torch.nn.functional.pad(target.indices(self.rows), (0, width - 8))
        self.arguments = {name: target.randn(*tokens, 1, target.dim) for name in "qkv"}
        self.arguments |= {"cache_lens": target.indices(lengths), "block_table": table}
        if not isinstance(new, int):
            self.arguments["cu_seqlens_q"] = target.offsets(new)
        self.arguments["mask"], self.sees = MASKS[mask]
        self.before = target.randn(2, max(map(max, self.rows)) + 1, page_size, 1, target.dim)
        self.caches = self.before.clone()
        self.arguments |= {"k_cache": self.caches[0], "v_cache": self.caches[1]}

        users = Counter(self.slot(b, j) for b in range(len(rows)) for j in self.used_keys(b))
        self.bad = [
            b for b in range(len(rows)) if any(users[self.slot(b, j)] > 1 for j in self.new_keys(b))
        ]

    def slot(self, b, j):
        return self.rows[b][j // self.page_size], j % self.page_size

    def new_keys(self, b):
        return range(self.lengths[b], self.lengths[b] + self.new[b])

    def used_keys(self, b):
        new = self.new_keys(b)
        return [j for j in range(new.stop) if j in new or any(self.sees(p, j) for p in new)]

    def run(self, **changes):
        return attnkit.attention_with_cache(**self.arguments | changes)

    def assert_refused(self, message=OWN_SLOT, **changes):
        with pytest.raises(ValueError, match=message):
            self.run(**changes)
        assert self.caches.equal(self.before)

    def check(self, out=None):
        if self.bad and not self.target.on_gpu:
            self.assert_refused()
            return
        out = self.run() if out is None else out
        before, after = self.before.cpu(), self.before.cpu().clone()
        arrays = (out, *(self.arguments[name] for name in "qkv"))
        by_sequence = (x.cpu().reshape(-1, self.target.dim).split(self.new) for x in arrays)
        for b, (got, q, k, v) in enumerate(zip(*by_sequence, strict=True)):
            if b in self.bad:
                assert got.isnan().all(), f"sequence {b}"
                continue
            new = torch.stack([k, v])
            for n, j in enumerate(self.new_keys(b)):
                page, slot = self.slot(b, j)
                after[:, page, slot, 0] = new[:, n]
            old = before[:, self.rows[b]].flatten(1, 3)[:, : self.lengths[b]]
            self._check_sequence(b, got, q, *torch.cat([old, new], 1).double())
        assert self.caches.cpu().equal(after)

    def _check_sequence(self, b, got, q, k, v):
        seen = [[self.sees(p, j) for j in range(len(k))] for p in self.new_keys(b)]
        seen = torch.tensor(seen, dtype=torch.bool).view(len(q), len(k))
        scores = (q.double() @ k.T * self.target.dim**-0.5).masked_fill(~seen, -torch.inf)
        error = 3e-2 if got.itemsize == 2 else 1e-4
        torch.testing.assert_close(got.double(), scores.softmax(-1) @ v, atol=error, rtol=0)


# Lengths, rows of the table, other settings, and the sequences that are bad.
STEPS = {
    "beams on a shared page": ([6, 6, 5], [[1, 2], [1, 2], [3, 4]], {}, [0, 1]),
    "padding with a zeroed table": ([6, 0, 0, 3], [[0, 2], [], [], [1]], {}, [1, 2]),
    "padding rows alone on a page": ([6, 0, 0], [[1, 2], [], []], {}, [1, 2]),
    "a slot that a longer sequence reads": ([5, 7], [[1, 2], [1, 2]], {}, [0]),
    "a page twice in one row": ([5, 5], [[1, 1], [2, 3]], {}, [0]),
    "a page twice among the new tokens": ([4, 0], [[1, 2, 2], [3, 4]], {"new": 6}, [0]),
    "the last page of a prefill": ([2, 9], [[1, 2, 3, 4], [5, 4, 6]], {"new": [12, 1]}, [0]),
    "a page that only a mask reaches": ([12], [[1, 2, 3, 1]], {"mask": "window and sink"}, [0]),
    "a shared prefix": ([8, 9, 4], [[1, 2, 3], [1, 2, 4], [1, 5]], {}, []),
    "a page shared with an idle sequence": ([6, 7], [[1, 2], [1, 2]], {"new": [1, 0]}, []),
    "a ring of pages under a window": ([13], [[1, 2, 1, 2]], {"mask": "window"}, []),
    "a ring within one page": ([8], [[1, 1, 1]], {"mask": "window"}, []),
    "a freed page that a mask hides": ([12], [[1, 2, 3, 2]], {"mask": "window and sink"}, []),
}


@on(EACH_DEVICE + ONE_GENERAL)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", STEPS)
def test_steps(target, name, width):
    lengths, rows, settings, bad = STEPS[name]
    step = Step(target, lengths, rows, width=width, **settings)
    assert step.bad == bad
    with poisoned_scratch(step.caches.device):
        step.check()


def random_step(target, batch, pages, new=None, **settings):
    rows = [random.choices(range(pages), k=8) for _ in range(batch)]
    new = new or random.choice([1, 1, 3, random.choices(range(7), k=batch)])
    lengths = random.choices(range(17), k=batch)
    return Step(target, lengths, rows, new, page_size=random.choice([3, 4]), **settings)


@on(EACH_DEVICE)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("mask", MASKS)
def test_random_tables(target, mask, width):
    for _ in range(40):
        batch = random.randint(1, 6)
        random_step(target, batch, 3 * batch**2, mask=mask, width=width).check()


@pytest.mark.sanitizer
@on(EACH_DEVICE)
@pytest.mark.parametrize("batch", [33, 256, 700])
def test_large_batches(target, batch):
    random_step(target, batch, 6 * batch, new=1).check()


@on(ONE_GPU)
@pytest.mark.parametrize("width", WIDTHS)
def test_a_graph_follows_its_table(target, width):
    def step_with(rows):
        return Step(target, [6, 6, 5], [*rows, [3, 5]], width=width)

    captured = step_with([[1, 2], [1, 4]])
    graph, out = capture(captured.run)
    for rows in ([[1, 2], [1, 2]], [[1, 2], [1, 4]], [[1, 4], [1, 2]], [[1, 3], [1, 2]]):
        step = step_with(rows)
        for name, array in step.arguments.items():
            if array is not None:
                captured.arguments[name].copy_(array)
        graph.replay()
        step.caches = captured.caches
        step.check(out)


@on(ONE_GPU)
@pytest.mark.parametrize("how", [*ON_HOST, "ATTNKIT_CHECK"])
@pytest.mark.parametrize("name", [name for name in STEPS if "mask " not in name])
def test_values_that_the_host_can_read_raise(target, monkeypatch, name, how):
    lengths, rows, settings, bad = STEPS[name]
    step = Step(target, lengths, rows, **settings)
    if how == "ATTNKIT_CHECK":
        monkeypatch.setenv(how, "1")
    else:
        indices = {"cache_lens", "block_table", "cu_seqlens_q"} & set(step.arguments)
        step.arguments |= {x: ON_HOST[how](step.arguments[x]) for x in indices}
    if bad:
        step.assert_refused()
    else:
        step.check()


@on(EACH_DEVICE)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_lens": [5, -1]}, "cache_lens: expected lengths of at least 0, got -1"),
        ({"cache_lens": 32}, "cache_lens: expected lengths within the cache's capacity of 32"),
        ({"cache_lens": [5, 5], "block_table": [[1, 2], [5, 4]]}, "block_table: expected .*got 5"),
        ({"cu_seqlens_q": [0, 2, 1]}, "cu_seqlens_q: expected offsets that never decrease"),
    ],
)
def test_bad_lengths_and_pages_in_lists_raise(target, changes, message):
    step = Step(target, [5, 5], [[1, 2], [3, 4]], new=[1, 1])
    step.assert_refused(message, **{"cu_seqlens_q": [0, 1, 2]} | changes)


@on(EACH_DEVICE)
def test_latent_decoding_checks_lists_too(target):
    q, cache = target.randn(1, 1, 2, 24), target.randn(3, 4, 24)
    with pytest.raises(ValueError, match=r"block_table: expected .*got 3"):
        attnkit.mla_decode(q, cache, [5], rank=16, scale=1.0, block_table=[[0, 3]])


@on(ONE_GPU)
@pytest.mark.parametrize("kind", ["numpy", "cpu"])
@pytest.mark.parametrize("name", ["cache_lens", "block_table"])
def test_a_capture_refuses_host_arrays_that_could_change(target, name, kind):
    step = Step(target, [5, 5], [[1, 2], [3, 4]])
    on_host = {name: ON_HOST[kind](step.arguments[name])}
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step.arguments["q"].add_(0)  # an empty graph draws a warning
        with pytest.raises(ValueError, match=f"{name}: .* while a CUDA graph is captured"):
            step.run(**on_host)
    assert step.caches.equal(step.before)


def test_jax_checks_constants_while_it_traces():
    from jax_bridge import jax

    def trace(lengths, table, slots):
        def step(q, cache, states):
            mask = masks.window(5) & masks.dense(np.ones((1, 8), bool))
            attnkit.attention_with_cache(
                q, cache, cache, lengths, k=q, v=q, block_table=table, mask=mask
            )
            return attnkit.linear_attention_decode(q, q, q, states, slots)

        shapes = (2, 1, 1, 8), (3, 4, 1, 8), (2, 1, 8, 8)
        return jax.eval_shape(step, *(jax.ShapeDtypeStruct(x, np.float32) for x in shapes))

    assert trace([5, 5], [[0, 1], [0, 2]], [1, 0])[0].shape == (2, 1, 1, 8)
    with pytest.raises(ValueError, match=OWN_SLOT):
        trace([5, 5], [[0, 1], [0, 1]], [1, 0])
    with pytest.raises(ValueError, match="cache_lens: expected lengths within"):
        trace(8, [[0, 1], [0, 2]], [1, 0])
    with pytest.raises(ValueError, match="slots: expected each slot at most once"):
        trace([5, 5], [[0, 1], [0, 2]], np.array([1, 1]))


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", ON_HOST)
@pytest.mark.parametrize(("slots", "message"), [([1, 1], "each slot at most"), ([0, 5], "-1 or")])
def test_bad_linear_slots_on_the_host_raise(target, kind, slots, message):
    step = draw_step(target, slots)
    before = step["states"].clone()
    with pytest.raises(ValueError, match=f"slots: expected {message}"):
        attnkit.linear_attention_decode(**step | {"slots": ON_HOST[kind](step["slots"])})
    assert step["states"].equal(before)


@pytest.mark.sanitizer
@on(ONE_GENERAL)
@pytest.mark.parametrize("batch", [8, 512, 700])
def test_linear_slots_named_twice_give_nan_on_the_gpu(target, batch):
    slots = [3, -1, -1, *random.choices(range(2 * batch), k=batch - 4), 3]
    twice = target.indices([x >= 0 and slots.count(x) > 1 for x in slots], torch.bool)

    def decode(**step):
        out = attnkit.linear_attention_decode(**step | {"slots": target.indices(slots)})
        assert out[twice].isnan().all()
        return out.masked_fill(twice[:, None, None, None], 0)

    # Those entries must otherwise act as padding does.
    step = draw_step(target, slots)
    step["states"] = target.randn(2 * batch, *step["states"].shape[1:])
    step["slots"].masked_fill_(twice, -1)
    check_step(step, decode)
