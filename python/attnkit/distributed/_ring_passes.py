"""The forward and backward passes round the ring. Each transfer runs beside a block of scores."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import attnkit
from attnkit.distributed._inputs import sum_dtype
from attnkit.distributed._ring_schedule import Block, RingSchedule, Step
from attnkit.distributed._transfers import Shift


@dataclass
class RingPasses:
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    schedule: RingSchedule
    options: dict[str, Any]  # those that every block shares

    def forward(self) -> tuple[Tensor, Tensor]:
        steps = [Step(0, self.schedule.own_block()), *self.schedule.remote_steps()]
        q, k, v = self.q, self.k, self.v
        for at, step in enumerate(steps):
            next_keys = self._fetch_keys(steps, at, k, v)
            if block := step.block:
                rows, keys = block.rows, block.keys
                part, part_lse = attnkit.attention(
                    q[:, rows], k[:, keys], v[:, keys], return_lse=True, **self._options_of(block)
                )
                part = part.to(sum_dtype(q))
                if at == 0:
                    out, lse = part, part_lse
                elif part.shape == out.shape:
                    out, lse = attnkit.merge([out, part], [lse, part_lse])
                else:
                    merged = attnkit.merge([out[:, rows], part], [lse[:, rows], part_lse])
                    out[:, rows], lse[:, rows] = merged
            k, v = next_keys.wait()
        return out.to(q.dtype), lse

    def backward(self, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor) -> list[Tensor]:
        """dq, dk, dv and, if there are sinks, d_sinks.

        The sums of dk and dv follow their keys one step behind, all the way home. Half of this
        rank's own block hides the first transfer, and the other half the last.
        """
        sharding = self.schedule.sharding
        early, late = self.schedule.own_halves()
        steps = [Step(0, early), *self.schedule.remote_steps(), Step(sharding.size, late)]
        inputs = [x for x in (self.q, self.k, self.v, self.sinks) if x is not None]
        dq, dk, dv, *d_sinks = (x.new_zeros(x.shape, dtype=sum_dtype(self.q)) for x in inputs)
        k, v = self.k, self.v
        for at, step in enumerate(steps):
            next_keys = self._fetch_keys(steps, at, k, v)
            hops = step.distance - steps[at - 1].distance if at else 0
            sums = Shift(sharding, (dk, dv), hops, first_tag=2)
            if block := step.block:
                rows, keys = block.rows, block.keys
                dq_part, dk_part, dv_part, _, d_sinks_part = attnkit.attention_backward(
                    d_out[:, rows],
                    self.q[:, rows],
                    k[:, keys],
                    v[:, keys],
                    out[:, rows],
                    lse[:, rows],
                    d_lse=d_lse[:, rows],
                    return_modifier_grads=True,
                    **self._options_of(block),
                )
                dq[:, rows].add_(dq_part)
                if d_sinks_part is not None:
                    d_sinks[0].add_(d_sinks_part)
            k, v = next_keys.wait()
            dk, dv = sums.wait()
            if block:
                dk[:, keys].add_(dk_part)
                dv[:, keys].add_(dv_part)
        return [d.to(x.dtype) for d, x in zip((dq, dk, dv, *d_sinks), inputs, strict=True)]

    def _fetch_keys(self, steps: list[Step], at: int, k: Tensor, v: Tensor) -> Shift:
        """Passes on the keys and values of step `at`, for those of the next."""
        sharding = self.schedule.sharding
        if at + 1 == len(steps) or steps[at + 1].distance == sharding.size:
            return Shift(sharding, (self.k, self.v), hops=0)
        return Shift(sharding, (k, v), steps[at + 1].distance - steps[at].distance)

    def _options_of(self, block: Block) -> dict[str, Any]:
        # A sink counts once for each row: among the rank's own keys.
        sinks = self.sinks if block.source == self.schedule.sharding.rank else None
        return {**self.options, **self.schedule.mask_options(block), "sinks": sinks}
