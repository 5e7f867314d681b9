"""How many heads, or queries, a form may work on at once."""

from functools import lru_cache
from typing import NamedTuple

from attnkit._ops.mla.sizes import Sizes

# Working memory may take this share of the whole expanded K and V. The rest of a quarter is left
# for what the estimates leave out.
SHARE_OF_EXPANDED = 0.23
# Below this, smaller groups would save little memory and leave a GPU waiting for launches.
LEAST_BYTES = 100 << 20
# A 16-bit sum of so many terms is about as accurate as one that autograd would make.
MOST_NARROW_TERMS = 4
# Each strip of queries pays for a gradient of all the keys and weights, which this many repay.
LEAST_STRIP_TOKENS = 2048


class Room(NamedTuple):
    """How the expanded backward holds its gradients."""

    overwrites_keys: bool
    # Whether each group's dk and dv stay, so that one product takes all heads' to the latents.
    keeps_key_gradients: bool
    # Whether those of q and q_rope are columns of one array, as the weights' are.
    shares_query_gradients: bool
    sum_dtype: str | None  # of the latents' gradient, if it is wider than they are


def working_bytes(sizes: Sizes) -> float:
    """What is left of the budget after lse."""
    expanded = sizes.k_tokens * sizes.heads * (sizes.qk_dim + sizes.v_dim) * sizes.itemsize
    lse = sizes.q_tokens * sizes.heads * _sum_itemsize(sizes)
    return max(expanded * SHARE_OF_EXPANDED, LEAST_BYTES) - lse


def fused_bytes(sizes: Sizes) -> int:
    """The CPU holds the absorbed queries, the keys and the mixed latents; a GPU holds nothing."""
    if sizes.gpu:
        return 0
    rows = sizes.q_tokens * sizes.heads
    elements = (rows + sizes.k_tokens) * sizes.latent_width + rows * sizes.rank
    return elements * _sum_itemsize(sizes)


def expanded_groups(sizes: Sizes, backward: bool, repeats_forward: bool) -> int:
    per_head, shared = _expanded_bytes(sizes, backward, repeats_forward)
    count = _groups(sizes, per_head, shared)
    if backward and sizes.itemsize == 2 and count > MOST_NARROW_TERMS:
        # fp32 sums stand in for 16-bit gradients, which are made when the groups' arrays are gone.
        count = _groups(sizes, per_head, shared + sizes.k_tokens * sizes.latent_width * (4 - 2))
    # One group would be the whole expanded K and V.
    return max(count, min(2, sizes.heads))


@lru_cache(maxsize=256)
def room_in_backward(sizes: Sizes, groups: int, repeats_forward: bool) -> Room:
    per_head, shared = _expanded_bytes(sizes, True, repeats_forward)
    most, kv_width = -(-sizes.heads // groups), sizes.qk_dim + sizes.v_dim
    kept = (sizes.heads - most) * sizes.k_tokens * kv_width * sizes.itemsize
    keeps = sizes.overwrites_keys and most * per_head + shared + kept <= working_bytes(sizes)
    # An operator copies apart the gradients that share an array, when the groups' arrays are gone.
    copied = (sizes.q_tokens * sizes.qk_dim + sizes.rank * kv_width) * sizes.heads * sizes.itemsize
    is_wide = sizes.itemsize == 2 and groups > MOST_NARROW_TERMS and not keeps
    return Room(
        sizes.overwrites_keys, keeps, copied <= working_bytes(sizes), "float32" if is_wide else None
    )


def _expanded_bytes(sizes: Sizes, backward: bool, repeats_forward: bool) -> tuple[int, int]:
    """For each head, and for all together."""
    kv_width = sizes.qk_dim + sizes.v_dim
    kv, weights = sizes.k_tokens * kv_width, sizes.rank * kv_width
    q = sizes.q_tokens * sizes.qk_dim
    held = kv + (q if sizes.rope_dim else 0)
    passing = (kv + weights) * _widened_itemsize(sizes)
    if backward:
        held = 2 * held - (kv if sizes.overwrites_keys else 0)
        held += sizes.q_tokens * sizes.v_dim if repeats_forward else 0
        # The kernel's sums of dq, and two statistics for each row, are gone before any product.
        # A kernel that makes dq in a pass of its own needs no sums.
        kernel = sizes.expanded_kernel if sizes.overwrites_keys else None
        sums = 0 if kernel and kernel.backward_passes > 1 else q
        passing = max(passing, (sums + 2 * sizes.q_tokens) * _sum_itemsize(sizes))
    per_head = held * sizes.itemsize + passing
    # The backward's copy of the weights becomes their gradient, but for its RoPE columns.
    copied_weights = sizes.rank * sizes.heads * (sizes.rope_dim if backward else kv_width)
    shared = copied_weights * sizes.itemsize
    return per_head, shared + sizes.k_tokens * sizes.rank * _widened_itemsize(sizes)


def absorbed_groups(sizes: Sizes, backward: bool) -> int:
    if sizes.selection and sizes.selection.shared_by_heads:
        return min(sizes.heads, 1)
    return _groups(sizes, *_absorbed_bytes(sizes, backward))


def absorbed_strips(sizes: Sizes) -> int:
    """Both passes take the backward's, so that they share the mask's plans."""
    selection = sizes.selection
    if not (selection and selection.shared_by_heads and selection.can_cut_rows and sizes.heads):
        return 1
    per_head, _ = _absorbed_bytes(sizes._replace(k_tokens=0), backward=True)
    wanted = -(-per_head * sizes.heads // max(int(working_bytes(sizes)), 1))
    rows = sizes.q_tokens if selection.packed else int(sizes.q_len)
    return max(min(wanted, sizes.q_tokens // LEAST_STRIP_TOKENS, rows), 1)


def _absorbed_bytes(sizes: Sizes, backward: bool) -> tuple[int, int]:
    """For each head, and for all together."""
    both_widths = sizes.latent_width + sizes.rank
    keys = sizes.k_tokens * sizes.latent_width
    widest = max(sizes.dim, sizes.v_dim)
    operands = sizes.q_tokens * (sizes.rank + widest) + sizes.rank * widest
    per_head = sizes.q_tokens * both_widths * sizes.itemsize + operands * _widened_itemsize(sizes)
    shared = keys * sizes.itemsize if sizes.rope_dim else 0
    if backward:
        key_gradients = sizes.k_tokens * both_widths * sizes.itemsize
        per_head = 2 * per_head + sizes.q_tokens * sizes.latent_width * _sum_itemsize(sizes)
        # A GPU may write each head's share of the keys' gradients before it sums them.
        per_head += key_gradients if sizes.gpu else 0
        shared += key_gradients + keys * _sum_itemsize(sizes)
    return per_head, shared


def _groups(sizes: Sizes, bytes_per_head: int, shared_bytes: int) -> int:
    heads = max(int(working_bytes(sizes) - shared_bytes) // max(bytes_per_head, 1), 1)
    return -(-sizes.heads // heads)


def _sum_itemsize(sizes: Sizes) -> int:
    return max(sizes.itemsize, 4)


def _widened_itemsize(sizes: Sizes) -> int:
    """What an element costs in the copy that a product makes of its operands, if it makes one."""
    return 0 if sizes.product_itemsize == sizes.itemsize else sizes.product_itemsize
