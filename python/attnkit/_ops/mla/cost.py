"""The cost model, which picks the form of each pass. docs/mla.md states it."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Final, NamedTuple

from attnkit._ops.mla import budget, kernels
from attnkit._ops.mla.sizes import Sizes

FUSED: Final = "fused"
ABSORBED: Final = "absorbed"
EXPANDED: Final = "expanded"


class Rates(NamedTuple):
    """Round figures: only their ratios matter, and near a tie either form will do."""

    product: float  # FLOP/s of the framework's matrix products
    tuned: float  # FLOP/s of attention at the head dims that have a kernel of their own
    general: float  # FLOP/s of attention otherwise
    memory: float  # bytes/s


GPU_16_BIT = Rates(product=600e12, tuned=550e12, general=120e12, memory=2.5e12)
GPU_FP32 = Rates(product=45e12, tuned=20e12, general=20e12, memory=2.5e12)
CPU = Rates(product=400e9, tuned=350e9, general=350e9, memory=20e9)
SECONDS_PER_STEP = 10e-6
BACKWARD_PER_FORWARD = 2.5
# FLOP/s of the tuned kernels for head dims above 256.
WIDE_FORWARD, WIDE_BACKWARD = 680e12, 380e12

# A GPU gathers keys for so many heads at once, however few there are.
GATHER_ROWS = 64
# Up to so many keys for each selected one, masked tiles are weighed, at this share of their rate.
MOST_KEYS_PER_SELECTED, MASKED_SHARE = 4, 0.6

GPU_CHUNK_BYTES = 128
WIDEST_FUSED = 128
# A block of the fused kernel takes this many queries of one head through all of their keys.
FUSED_ROWS, GPU_BLOCKS = 64, 132


class Estimate(NamedTuple):
    seconds: float
    groups: int
    strips: int = 1


class Choice(NamedTuple):
    form: str
    estimates: Mapping[str, Estimate]

    @property
    def groups(self) -> int:
        return self.estimates[self.form].groups

    @property
    def strips(self) -> int:
        return self.estimates[self.form].strips


@lru_cache(maxsize=256)
def choose_forward(sizes: Sizes, forced: str) -> Choice:
    estimates = {}
    small = max(sizes.latent_width, sizes.dim, sizes.v_dim) <= WIDEST_FUSED
    fits = small and budget.fused_bytes(sizes) <= budget.working_bytes(sizes)
    if forced == FUSED and sizes.selection and sizes.gpu:
        forced = ABSORBED  # The GPU's fused kernel does not gather.
    if forced == FUSED or (fits and not sizes.selection):
        estimates[FUSED] = _fused(sizes)
    estimates[ABSORBED] = _absorbed(sizes, backward=False)
    estimates[EXPANDED] = _expanded(sizes, backward=False, repeats_forward=False)
    return _cheapest(estimates, forced)


@lru_cache(maxsize=256)
def choose_backward(sizes: Sizes, forced: str) -> Choice:
    repeats_forward = choose_forward(sizes, forced).form != EXPANDED
    estimates = {
        ABSORBED: _absorbed(sizes, backward=True),
        EXPANDED: _expanded(sizes, backward=True, repeats_forward=repeats_forward),
    }
    return _cheapest(estimates, ABSORBED if forced == FUSED else forced)


def _cheapest(estimates: Mapping[str, Estimate], forced: str) -> Choice:
    if forced and forced not in estimates:
        raise ValueError(
            f"ATTNKIT_MLA_FORM: expected {FUSED}, {ABSORBED} or {EXPANDED}, got {forced}"
        )
    return Choice(forced or min(estimates, key=lambda form: estimates[form].seconds), estimates)


def _rates(sizes: Sizes) -> Rates:
    if sizes.gpu is None:
        return CPU
    return GPU_16_BIT if sizes.itemsize == 2 else GPU_FP32


def _attention_seconds(sizes: Sizes, qk_dim: int, v_dim: int, group: int) -> tuple[float, float]:
    """Of the forward and of the backward, where `group` heads share a KV head."""
    rates = _rates(sizes)
    forward_rate = backward_rate = rates.general
    width = qk_dim + v_dim
    if sizes.gpu:
        kernel = kernels.kernel_for(sizes.gpu, qk_dim, v_dim)
        if kernel.name == "unsupported":
            return math.inf, math.inf
        width = max(kernel.width, _padded(sizes, sizes.itemsize, qk_dim, v_dim))
        if kernel.is_tuned:
            forward_rate = WIDE_FORWARD if kernel.is_wide else rates.tuned
            backward_rate = WIDE_BACKWARD if kernel.is_wide else rates.tuned
    per_score = 2 * width / forward_rate, 2 * width * BACKWARD_PER_FORWARD / backward_rate
    forward, backward = (sizes.scores * seconds for seconds in per_score)
    if not (selection := sizes.selection):
        return forward, backward

    heads = max(group, 1) if selection.shared_by_heads else 1
    rows = -(-heads // GATHER_ROWS) * GATHER_ROWS if sizes.gpu else heads
    gathered = sizes.pairs(selection.keys) * sizes.heads / heads
    # The forward reads each gathered key, and the backward also adds to its gradient in fp32.
    read, added = (qk_dim * size / rates.memory for size in (sizes.itemsize, 4))
    by_gather = (
        gathered * max(rows * per_score[0], read),
        gathered * max(rows * per_score[1], read + added),
    )
    if selection.packed or sizes.k_len > MOST_KEYS_PER_SELECTED * selection.keys:
        return by_gather
    return min(by_gather, (forward / MASKED_SHARE, backward / MASKED_SHARE))


def _padded(sizes: Sizes, itemsize: int, *dims: int) -> int:
    """The sum of these widths, as the general kernels see them."""
    step = GPU_CHUNK_BYTES // itemsize if sizes.gpu else 1
    return sum(-(-dim // step) * step for dim in dims)


def _projection_flops(sizes: Sizes, tokens: int) -> int:
    return 2 * tokens * sizes.heads * sizes.rank * (sizes.dim + sizes.v_dim)


def _fused(sizes: Sizes) -> Estimate:
    """Its arithmetic is fp32 for 16-bit arrays too."""
    rate = (GPU_FP32 if sizes.gpu else CPU).general
    flops = 2 * sizes.scores * _padded(sizes, 4, sizes.rank, sizes.rope_dim, sizes.rank)
    seconds = (flops + _projection_flops(sizes, sizes.q_tokens)) / rate
    lengths = math.ceil(sizes.q_len), int(sizes.k_len)
    if (
        sizes.gpu
        and all(lengths)
        and "decode" in kernels.kernel_for(sizes.gpu, 1, 1, *lengths).name
    ):
        # Plain attention would split the keys over the GPU, where this form leaves blocks idle.
        blocks = sizes.sequences * sizes.heads
        seconds *= max(blocks, GPU_BLOCKS) / blocks * FUSED_ROWS / sizes.q_len
    return Estimate(seconds + SECONDS_PER_STEP, groups=1)


def _absorbed(sizes: Sizes, backward: bool) -> Estimate:
    rates, groups = _rates(sizes), budget.absorbed_groups(sizes, backward)
    strips = budget.absorbed_strips(sizes)
    dims = sizes.latent_width, sizes.rank
    attention, its_backward = _attention_seconds(sizes, *dims, group=sizes.heads)
    products = _projection_flops(sizes, sizes.q_tokens) / rates.product
    moved = (2 * sizes.q_tokens * sizes.heads + groups * strips * sizes.k_tokens) * sum(dims)
    steps = 3 + bool(sizes.rope_dim)
    if backward:
        attention += its_backward
        products, moved, steps = 2.5 * products, 3 * moved, 3 * steps
    return _total(sizes, attention + products, moved, steps * strips, groups)._replace(
        strips=strips
    )


def _expanded(sizes: Sizes, backward: bool, repeats_forward: bool) -> Estimate:
    groups = budget.expanded_groups(sizes, backward, repeats_forward)
    attention, its_backward = _attention_seconds(sizes, sizes.qk_dim, sizes.v_dim, group=1)
    products = _projection_flops(sizes, sizes.k_tokens) / _rates(sizes).product
    moved = 2 * sizes.k_tokens * sizes.heads * (sizes.qk_dim + sizes.v_dim)
    steps = 2 + 2 * bool(sizes.rope_dim)
    if backward:
        attention = its_backward + (attention if repeats_forward else 0)
        products, moved, steps = 3 * products, 3 * moved, 3 * steps
    return _total(sizes, attention + products, moved, steps, groups)


def _total(sizes: Sizes, arithmetic: float, moved: int, steps: int, groups: int) -> Estimate:
    """`moved` counts elements, and `steps` the calls that each group makes."""
    traffic = moved * sizes.itemsize / _rates(sizes).memory
    return Estimate(arithmetic + traffic + groups * steps * SECONDS_PER_STEP, groups)
