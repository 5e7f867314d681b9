"""Greedy generation with continuous batching, a paged KV cache and a shared prefix."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from pretrained import use_attention
from torch import Tensor
from transformers import AttentionInterface

import attnkit
from attnkit.transformers import refuse_extras

NAME = "attnkit_serving"

# Maps a layer's index, its q, k, v as [tokens, heads, dim] and its scale to its output.
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


class PoolTooSmallError(ValueError):
    pass


@dataclass(eq=False)
class Request:
    prompt: list[int]  # what follows the shared prefix
    max_new_tokens: int
    generated: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens are in those pages

    @property
    def uncached(self) -> list[int]:
        """The rest of the prompt, or after that the latest generated token."""
        return (self.prompt + self.generated)[self.cached :]


@dataclass(frozen=True)
class LayerCache:
    prefix_k: Tensor  # [1, prefix, kv_heads, dim]
    prefix_v: Tensor
    k_pages: Tensor  # [pages, page_size, kv_heads, dim]
    v_pages: Tensor


@dataclass(frozen=True)
class Batch:
    """Where each request of a step is in the packed tokens and in the cache."""

    cu_seqlens_q: Tensor
    cache_lens: Tensor
    block_table: Tensor


class Engine:
    """Serves requests that all continue `prefix`. Each feeds up to `chunk` tokens in a step."""

    def __init__(
        self, model: Any, prefix: list[int], pages: int, page_size: int, chunk: int
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_pages = list(range(pages))
        self.layers: dict[int, LayerCache] = {}
        self._model = model
        self._prefix_length = len(prefix)
        self._pages, self._page_size, self._chunk = pages, page_size, chunk
        stop = model.generation_config.eos_token_id
        self._stop_tokens = stop if isinstance(stop, list) else [stop]

        AttentionInterface.register(NAME, _layer_attention)
        use_attention(model, NAME)
        self._forward(prefix, list(range(len(prefix))), self._attend_within_prefix, predict_at=[-1])

    def submit(self, request: Request) -> None:
        if not request.prompt or request.max_new_tokens < 1:
            raise ValueError("a request needs a prompt and at least one token to generate")
        if (needed := self._most_pages(request)) > self._pages:
            raise PoolTooSmallError(f"a request needs {needed} pages, and there are {self._pages}")
        self.waiting.append(request)

    def step(self) -> dict[Request, list[int]]:
        """Runs the model once over all running requests, and returns the tokens each one fed."""
        self._admit()
        fed = {request: request.uncached[: self._chunk] for request in self.running}
        if not fed:
            return fed

        tokens: list[int] = []
        positions: list[int] = []
        for request, chunk in fed.items():
            while len(request.pages) * self._page_size < request.cached + len(chunk):
                request.pages.append(self.free_pages.pop())
            first = self._prefix_length + request.cached
            tokens += chunk
            positions += range(first, first + len(chunk))

        ends = list(accumulate(map(len, fed.values())))
        width = max(len(request.pages) for request in fed)
        batch = Batch(
            cu_seqlens_q=self._indices([0, *ends]),
            cache_lens=self._indices([request.cached for request in fed]),
            block_table=self._indices([r.pages + [-1] * (width - len(r.pages)) for r in fed]),
        )
        attend = partial(self._attend, batch)
        predictions = self._forward(tokens, positions, attend, [end - 1 for end in ends])

        for (request, chunk), token in zip(fed.items(), predictions, strict=True):
            request.cached += len(chunk)
            if not request.uncached:
                self._emit(request, token)
        return fed

    def _attend(
        self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None
    ) -> Tensor:
        cache = self.layers[layer]
        # Prefill chunks and decode steps alike: append to the request's pages and attend to them.
        own, own_lse = attnkit.attention_with_cache(
            q,
            cache.k_pages,
            cache.v_pages,
            batch.cache_lens,
            k=k,
            v=v,
            block_table=batch.block_table,
            cu_seqlens_q=batch.cu_seqlens_q,
            scale=scale,
            return_lse=True,
        )
        # Every token sees the whole prefix, so together they are one sequence and read it once.
        shared, shared_lse = attnkit.attention(
            q[None], cache.prefix_k, cache.prefix_v, scale=scale, return_lse=True
        )
        out: Tensor = attnkit.merge([own, shared[0]], [own_lse, shared_lse[0]])[0]
        return out

    def _attend_within_prefix(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None
    ) -> Tensor:
        """Also sets up the layer's cache, now that the shapes of its keys and values are known."""
        k_pages, v_pages = (x.new_empty(self._pages, self._page_size, *x.shape[1:]) for x in (k, v))
        self.layers[layer] = LayerCache(k[None].clone(), v[None].clone(), k_pages, v_pages)
        out: Tensor = attnkit.attention(q[None], k[None], v[None], causal=True, scale=scale)
        return out[0]

    def _admit(self) -> None:
        # Pages are taken only as a request grows, but none is let in that could find them gone.
        spare = self._pages - sum(map(self._most_pages, self.running))
        while self.waiting and self._most_pages(self.waiting[0]) <= spare:
            self.running.append(self.waiting.popleft())
            spare -= self._most_pages(self.running[-1])

    def _most_pages(self, request: Request) -> int:
        # The last generated token is never fed back.
        return -(-(len(request.prompt) + request.max_new_tokens - 1) // self._page_size)

    def _emit(self, request: Request, token: int) -> None:
        request.generated.append(token)
        if token in self._stop_tokens or len(request.generated) == request.max_new_tokens:
            self.running.remove(request)
            self.free_pages += request.pages
            request.pages = []

    @torch.no_grad()
    def _forward(
        self, tokens: list[int], positions: list[int], attend: Attend, predict_at: list[int]
    ) -> list[int]:
        """The likeliest token after each of `predict_at`. The model sees one packed sequence."""
        logits = self._model(
            self._indices([tokens], torch.int64),
            position_ids=self._indices([positions], torch.int64),
            logits_to_keep=self._indices(predict_at, torch.int64),
            use_cache=False,
            attend=attend,
        ).logits
        predictions: list[int] = logits[0].argmax(-1).tolist()
        return predictions

    def _indices(self, values: list[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._model.device)


def _layer_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    **extras: object,
) -> tuple[Tensor, None]:
    """What each layer calls. transformers hands `attend` down from the call of the model."""
    refuse_extras({"attention_mask": attention_mask, "dropout": dropout or None, **extras})
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return attend(module.layer_idx, q, k, v, scaling)[None], None
