"""Which keys each query sees, in as little memory as the pattern allows."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit import masks

Band = tuple[int | None, int | None]


class Visible(NamedTuple):
    """A query sees the keys that every part which is set shows."""

    band: Band = (None, None)  # `left` and `right` of a window aligned bottom-right.
    start: Tensor | None = None  # `[B, Sq]`, and set together with `end`.
    end: Tensor | None = None
    booleans: Tensor | None = None  # `[B, 1, Sq, Sk]`, or `[B, 1, 1, Sk]` for all queries.
    may_be_packed: bool = False  # The mask was made without a look at the positions.
    is_cut: bool = False  # The model has dropped its first queries.
    selected: Tensor | None = None  # `[B, groups, Sq, count]`, as for `masks.selected`.

    def hides_nothing(self) -> bool:
        has_parts = self.start is not None or self.booleans is not None or self.selected is not None
        return self.band == (None, None) and not has_parts

    def real_keys(self) -> Tensor | None:
        """As far as the booleans tell: a token sees itself unless it is padding."""
        if self.booleans is None or self.booleans.shape[2] == 1:
            return self.booleans
        q_len, k_len = self.booleans.shape[2:]
        return self.booleans.diagonal(k_len - q_len, 2, 3)

    def last_rows(self, count: int) -> "Visible":
        start, end = (None if x is None else x[:, -count:] for x in (self.start, self.end))
        booleans, selected = (
            None if x is None else x[:, :, -count:] for x in (self.booleans, self.selected)
        )
        return self._replace(
            start=start, end=end, booleans=booleans, selected=selected, is_cut=True
        )

    def starting_at(self, first: Tensor, k_len: int) -> "Visible":
        """No query sees a key before its entry of `first`, `[B, Sq]`."""
        if self.start is None:
            return self._replace(start=first, end=torch.full_like(first, k_len))
        return self._replace(start=torch.maximum(self.start, first))

    def to(self, device: torch.device) -> "Visible":
        start, end, booleans, selected = (
            None if part is None else part.to(device)
            for part in (self.start, self.end, self.booleans, self.selected)
        )
        return self._replace(start=start, end=end, booleans=booleans, selected=selected)

    def bounds(self, q_len: int, k_len: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """`[B or 1, Sq]`: the keys inside both the band and the range, up to `k_len`."""
        own_key = torch.arange(k_len - q_len, k_len, device=device)[None]
        left, right = self.band
        start = torch.zeros_like(own_key) if left is None else own_key - left
        end = torch.full_like(own_key, k_len) if right is None else own_key + right + 1
        if self.start is not None and self.end is not None:
            start, end = torch.maximum(start, self.start), torch.minimum(end, self.end)
        return start, end.clamp(max=k_len)

    def evaluate(self, q_len: int, k_len: int, device: torch.device) -> Tensor:
        """Booleans that broadcast to `[B, groups, Sq, Sk]`."""
        keys, (start, end) = torch.arange(k_len, device=device), self.bounds(q_len, k_len, device)
        sees = (keys >= start[:, None, :, None]) & (keys < end[:, None, :, None])
        if self.selected is not None:
            sees = sees & masking_utils.build_selection_mask(self.selected, k_len)
        return sees if self.booleans is None else sees & self.booleans

    def beyond_band(self) -> list[masks.Mask]:
        """All but the selection, whose form depends on the layer's heads."""
        parts = []
        if self.start is not None and self.end is not None:
            parts.append(masks.ranges(self.start, self.end))
        if self.booleans is not None:
            parts.append(masks.dense(self.booleans))
        return parts
