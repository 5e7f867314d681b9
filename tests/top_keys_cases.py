"""Inputs for `top_keys`, and its judges."""

import itertools

import torch

import attnkit
import poison

# Poisoned integers are -1, which is also what `top_keys` pads with.
UNWRITTEN = -7


def draw(target, q_len, k_len, *, batch=2, heads=4, whole=False):
    """With `whole` numbers every score is exact in fp32, and many are equal."""
    shapes = (batch, q_len, heads, target.dim), (batch, k_len, target.dim), (batch, q_len, heads)
    if whole:
        return [target.randint(-2, 3, *shape).to(target.dtype) for shape in shapes]
    return [target.randn(*shape) for shape in shapes]


def draw_packed(target, q_lens, k_lens, **options):
    arrays = draw(target, sum(q_lens), sum(k_lens), batch=1, **options)
    offsets = {"cu_seqlens_q": target.offsets(q_lens), "cu_seqlens_k": target.offsets(k_lens)}
    return [x[0] for x in arrays], offsets


def run(q, k, weights, count, **options):
    with poison.poisoned_scratch(q.device):
        found = attnkit.top_keys(q, k, weights, count, **options)
    assert (found.dtype, found.device) == (torch.int32, q.device)
    assert found.shape == (*q.shape[:-3], 1, q.shape[-3], count)
    return found


def exact_scores(q, k, weights):
    """Of one sequence, as [Sq, Sk]."""
    q, k, weights = q.double(), k.double(), weights.double()
    scores = q.new_zeros(len(q), len(k))
    for head in range(q.shape[1]):
        scores += weights[:, head, None] * (q[:, head] @ k.T).relu()
    return scores


def _visible(scores, causal):
    everything = torch.ones_like(scores, dtype=torch.bool)
    return everything.tril(scores.shape[1] - scores.shape[0]) if causal else everything


def _as_lists(chosen, count):
    """Each row's keys in ascending order, then -1."""
    keys = chosen.shape[1]
    places = torch.arange(keys, device=chosen.device).where(chosen, keys).sort().values
    places = torch.nn.functional.pad(places, (0, count), value=keys)[:, :count]
    return places.where(places < keys, -1).int()


def _check_exactly(found, q, k, weights, causal):
    scores = exact_scores(q, k, weights).nan_to_num(nan=torch.inf)
    visible = _visible(scores, causal)
    order = scores.where(visible, -torch.inf).sort(descending=True, stable=True).indices
    chosen = torch.zeros_like(visible).scatter(1, order[:, : found.shape[1]], True) & visible
    torch.testing.assert_close(found, _as_lists(chosen, found.shape[1]))


def _check_within_rounding(found, q, k, weights, causal):
    scores, count = exact_scores(q, k, weights), found.shape[1]
    visible = _visible(scores, causal)
    chosen = torch.zeros(len(q), len(k) + 1, dtype=torch.bool, device=q.device)
    assert ((found >= -1) & (found < len(k))).all()
    chosen = chosen.scatter(1, found.long() + 1, True)[:, 1:]
    torch.testing.assert_close(found, _as_lists(chosen & visible, count))
    torch.testing.assert_close(chosen.sum(1), visible.sum(1).clamp_max(count))
    if scores.numel() > 0:
        worst_taken = scores.where(chosen, torch.inf).amin(1)
        best_left = scores.where(visible & ~chosen, -torch.inf).amax(1)
        # Products and sums are fp32 even for 16-bit arrays.
        unit = torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps
        slack = 4 * unit * exact_scores(q.abs(), k.abs(), weights.abs()).amax(1)
        assert (best_left <= worst_taken + slack).all()


def judge(found, q, k, weights, *, exact=False, causal=True, cu_seqlens_q=None, cu_seqlens_k=None):
    """`exact` is for scores that fp32 holds exactly, where only one answer is right."""
    check = _check_exactly if exact else _check_within_rounding
    if cu_seqlens_q is None:
        for sequence in zip(found[:, 0], q, k, weights, strict=True):
            check(*sequence, causal)
        return
    of_q = cu_seqlens_q.tolist()
    of_k = of_q if cu_seqlens_k is None else cu_seqlens_k.tolist()
    for rows, keys in zip(itertools.pairwise(of_q), itertools.pairwise(of_k), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        check(found[0, rows], q[rows], k[keys], weights[rows], causal)
    assert (found[0, : of_q[0]] == -1).all()
    assert (found[0, of_q[-1] :] == -1).all()


def check_top_keys(q, k, weights, count, *, exact=False, **options):
    found = run(q, k, weights, count, **options)
    judge(found, q, k, weights, exact=exact, **options)
    return found
