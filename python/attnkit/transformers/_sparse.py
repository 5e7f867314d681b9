"""Switches a sparse latent layer: it keeps its latents unexpanded, and its indexer is `top_keys`.

Its projections, norms and caches stay transformers' own.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from attnkit.transformers._counts import tokens_seen
from attnkit.transformers._indexer import choose_pools, choose_tokens
from attnkit.transformers._latent import can_absorb
from attnkit.transformers._packing import KEYWORD, cache_of, packing_in_layer
from attnkit.transformers._subclass import stock_class, subclass, switch

# Each model's RoPE in its indexer, or None for one that pools its keys instead.
_ROPES = {
    "axk2": "apply_rotary_pos_emb",
    "deepseek_v32": "apply_rotary_pos_emb",
    "glm_moe_dsa": "apply_rotary_pos_emb_interleave",
    "glm5_next": None,
}


def _model_of(stock: type) -> str:
    return stock.__module__.removeprefix("transformers.models.").partition(".modeling_")[0]


def is_sparse_latent(layer: nn.Module) -> bool:
    stock = stock_class(type(layer))
    if _model_of(stock) not in _ROPES or not hasattr(stock, "expand_kv"):
        return False
    # Before transformers had this mask, these layers cached expanded keys.
    return hasattr(sys.modules[stock.__module__], "create_compression_mask")


def switch_sparse(layer: Any) -> None:
    switch(layer, _layer_class)
    if layer.indexer is not None:  # Otherwise it takes an earlier layer's choice.
        switch(layer.indexer, _indexer_class)


@functools.cache
def _layer_class(stock: Any) -> type[nn.Module]:
    names = tuple(inspect.signature(stock.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, args, strict=False)) | kwargs
        return stock.forward(
            self, **(inputs if self.indexer is None else _for_indexer(self, inputs))
        )

    def expand_kv(self: Any, latents: Tensor, rope: Tensor) -> Any:
        return (latents, rope) if can_absorb(self) else stock.expand_kv(self, latents, rope)

    return subclass(
        stock, _layer_class, forward=forward, expand_kv=expand_kv, attnkit_absorbs=can_absorb
    )


@functools.cache
def _indexer_class(stock: Any) -> type[nn.Module]:
    file, rope = sys.modules[stock.__module__], _ROPES[_model_of(stock)]
    names = tuple(inspect.signature(stock.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        inputs = dict(zip(names, args, strict=False)) | kwargs
        if rope is None:
            return choose_pools(file, self, **inputs)
        return choose_tokens(file, getattr(file, rope), self, **inputs)

    return subclass(stock, _indexer_class, forward=forward)


def _for_indexer(layer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Adds the packing, and keeps it out of the counts, where it would hold for one row only."""
    states, counts, cache = inputs["hidden_states"], inputs["attention_mask"], cache_of(inputs)
    batch, q_len = states.shape[:2]
    if counts.ndim == 1:
        cached = 0 if cache is None else cache.get_seq_length(layer.layer_idx)
        if isinstance(cached, Tensor) or cached > 0:
            raise NotImplementedError(
                "cu_seq_lens_q: the offsets do not count cached tokens, so the cache must be new"
            )
        counts = torch.arange(q_len + 1, device=states.device).repeat(batch, 1)
    if KEYWORD not in inputs:
        # Positions are not read as packing in a padded batch, or after earlier tokens.
        is_plain = tokens_seen(counts, q_len) == torch.arange(1, q_len + 1, device=counts.device)
        inputs = inputs | {KEYWORD: packing_in_layer(inputs, is_plain)}
    return inputs | {"attention_mask": counts}
