"""A step over selected latents in FlashMLA's fp8 rows, through FlashMLA's own interface."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from attnkit.compat import flash_mla as our_flash_mla
from bench.attention.problem import Shape
from bench.attention.reference import masked_attention
from bench.case import FORWARD, Case, Trial, Work
from bench.contest import Contest
from bench.mla.decode import FLASH_MLA_PAGE, RANK, SCALE, WIDTH, flash_mla
from bench.sparse.problem import distinct_indices
from bench.steps import Decode, decode_contest

_COLUMNS_PER_SCALE = 128
_SAMPLED_TOKENS = 64


class _Fp8Step:
    """Random normal latents in shuffled pages, and each query's slots among them."""

    def __init__(self, shape: Shape, top: int, device: torch.device) -> None:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        slots = shape.batch * shape.k_len
        self.q = normal(shape.batch, shape.q_len, shape.heads, WIDTH)

        groups = normal(slots, RANK // _COLUMNS_PER_SCALE, _COLUMNS_PER_SCALE)
        # Powers of two, as DeepSeek rounds them.
        largest = groups.abs().amax(-1, keepdim=True).float()
        self._scales = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
        self._codes = (groups / self._scales).to(torch.float8_e4m3fn)
        self._rope = normal(slots, WIDTH - RANK)
        parts = [x.flatten(1).view(torch.uint8) for x in (self._codes, self._scales, self._rope)]
        self._cache = torch.cat(parts, 1).view(slots // FLASH_MLA_PAGE, FLASH_MLA_PAGE, 1, -1)

        keys = distinct_indices(torch.full(self.q.shape[:2], shape.k_len, device=device), top)
        table = torch.randperm(len(self._cache), device=device).view(shape.batch, -1)
        pages = table.gather(1, keys.flatten(1).long() // FLASH_MLA_PAGE).view_as(keys)
        self._slots = (pages * FLASH_MLA_PAGE + keys % FLASH_MLA_PAGE).int()

    def through(self, library: ModuleType) -> Decode:
        # The first call, which is neither captured nor timed, fills in FlashMLA's schedule.
        arguments = self.q, self._cache, None, None, RANK, *library.get_mla_metadata()
        options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": self._slots}
        return lambda: library.flash_mla_with_kvcache(*arguments, **options)[0]

    def exact(self, tokens: list[int]) -> Tensor:
        slots = self._slots.flatten(0, 1)[tokens].long()
        latents = (self._codes[slots].double() * self._scales[slots]).flatten(-2)
        k = torch.cat([latents, self._rope[slots].double()], -1)[:, :, None]
        q = self.q.flatten(0, 1)[tokens, None].double()
        return masked_attention(q, k, k[..., :RANK], slots[:1] >= 0, SCALE)[:, 0]


def fp8_step_case(
    batch: int, length: int, heads: int, queries: int, top: int, peers: Sequence[str] = ()
) -> Case:
    shape = Shape(batch, queries, length, heads, 1, WIDTH, v_dim=RANK)

    def contest(trial: Trial) -> Contest:
        step, tokens = _Fp8Step(shape, top, trial.device), range(batch * queries)
        sample = sorted({*random.sample(tokens, min(len(tokens), _SAMPLED_TOKENS)), tokens[-1]})
        work = Work.flops(shape.operations(queries * top), trial.settings)
        ours = step.through(our_flash_mla)
        others = dict.fromkeys(peers, lambda: step.through(flash_mla()))
        decoding = decode_contest(trial, work, step.exact(sample), ours, others, sample)
        return replace(decoding, table="decode")

    name = f"decode b{batch} s{length} h{heads} q{queries} top {top}"
    return Case(name, contest, FORWARD, dtype="bf16")
