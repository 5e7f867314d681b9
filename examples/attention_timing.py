"""Times attnkit and PyTorch's SDPA on the q, k and v that a model's layers really produce."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

import attnkit

ROUNDS = {"cuda": 30, "cpu": 3}


@dataclass(frozen=True)
class Layer:
    """The inputs of one attention call, as [batch, heads, seq, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None


def _ours(layer: Layer) -> Tensor:
    q, k, v = layer.q.transpose(1, 2), layer.k.transpose(1, 2), layer.v.transpose(1, 2)
    out: Tensor = attnkit.attention(q, k, v, causal=True, scale=layer.scale)
    return out


def _sdpa(layer: Layer) -> Tensor:
    grouped = layer.q.shape[1] != layer.k.shape[1]
    return scaled_dot_product_attention(
        layer.q, layer.k, layer.v, is_causal=True, scale=layer.scale, enable_gqa=grouped
    ).transpose(1, 2)


def record_layers(model: PreTrainedModel, tokens: Tensor) -> list[Layer]:
    layers: list[Layer] = []

    def record(
        module: object, q: Tensor, k: Tensor, v: Tensor, *_: object, **options: Any
    ) -> tuple[Tensor, None]:
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        layers.append(Layer(q, k, v, options.get("scaling")))
        return _sdpa(layers[-1]), None

    AttentionInterface.register("recorder", record)
    model.set_attn_implementation("recorder")
    with torch.no_grad():
        model.base_model(tokens, use_cache=False)
    return layers


@torch.no_grad()
def _forward(attend: Callable[[Layer], Tensor], layers: list[Layer]) -> None:
    for layer in layers:
        attend(layer)


def _forward_and_backward(attend: Callable[[Layer], Tensor], layers: list[Layer]) -> None:
    outs = [attend(layer) for layer in layers]
    inputs = [x for layer in layers for x in (layer.q, layer.k, layer.v)]
    torch.autograd.grad(outs, inputs, [out.detach() for out in outs])


def time_attention(layers: list[Layer]) -> dict[str, dict[str, float]]:
    """Median wall-clock milliseconds over all layers, by pass and then by library."""
    device = layers[0].q.device

    def milliseconds(call: Callable[[], None]) -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) * 1e3

    def taking_turns(*calls: Callable[[], None]) -> list[float]:
        _warm_up, *rounds = (list(map(milliseconds, calls)) for _ in range(1 + ROUNDS[device.type]))
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    times = {}
    for name, run in (("forward", _forward), ("forward and backward", _forward_and_backward)):
        ours, sdpa = taking_turns(partial(run, _ours, layers), partial(run, _sdpa, layers))
        times[name] = {"attnkit": ours, "sdpa": sdpa}
    return times
