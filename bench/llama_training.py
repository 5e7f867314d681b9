"""Trains a Llama-shaped model on padded and on packed batches, with attnkit and with `sdpa`.

It times the steps and compares the loss curves. A third run, `sdpa` on another of PyTorch's
kernels, shows how far rounding alone moves a curve. Exits with 1 if attnkit's is much further off.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

import attnkit.transformers
from bench.environment import describe_environment
from bench.timing import synchronize

IGNORED_LABEL = -100
WARM_UP_STEPS = 3
LEARNING_RATE = 3e-4
# attnkit's curve may be this many times as far from sdpa's as the other kernel's is.
NOISE_FACTOR = 5

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Size:
    tokens: int  # in each row of a batch
    layers: int
    heads: int
    kv_heads: int
    dim: int
    vocabulary: int
    dtype: torch.dtype


SIZES = {
    "cuda": Size(8192, 2, 16, 4, 128, 4096, torch.bfloat16),
    "cpu": Size(512, 2, 4, 1, 32, 256, torch.float32),
}


@dataclass(frozen=True)
class Run:
    losses: Tensor
    step_ms: float

    def distance_from(self, other: "Run") -> float:
        return float((self.losses - other.losses).abs().max())


def document(length: int, size: Size) -> Tensor:
    """A short phrase over and over, so that the loss falls only if attention works."""
    phrase = torch.randint(size.vocabulary, (int(torch.randint(4, 16, ())),))
    return phrase[torch.arange(length) % len(phrase)]


def padded_batch(size: Size) -> Batch:
    """One whole row, and one of which a quarter to a half is padding on the right."""
    lengths = torch.tensor([size.tokens, int(size.tokens * (0.5 + torch.rand(()) / 4))])
    real = torch.arange(size.tokens) < lengths[:, None]
    tokens = torch.stack([document(size.tokens, size) for _ in lengths])
    labels = tokens.masked_fill(~real, IGNORED_LABEL)
    return {"input_ids": tokens, "attention_mask": real, "labels": labels}


def packed_batch(size: Size) -> Batch:
    """One row, cut into eight documents at random places."""
    cuts = (torch.randperm(size.tokens - 1)[:7] + 1).sort().values.tolist()
    lengths = torch.tensor([0, *cuts, size.tokens]).diff().tolist()
    tokens = torch.cat([document(length, size) for length in lengths])[None]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    labels = tokens.masked_fill(positions == 0, IGNORED_LABEL)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels}


LAYOUTS: dict[str, Callable[[Size], Batch]] = {"padded": padded_batch, "packed": packed_batch}


def new_model(size: Size, implementation: str, device: torch.device) -> Any:
    """The same weights every time."""
    hidden = size.heads * size.dim
    config = AutoConfig.for_model(
        "llama",
        vocab_size=size.vocabulary,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        max_position_embeddings=size.tokens,
        use_cache=False,  # With a cache, transformers does not look for packed sequences.
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=size.dtype
        )
    return model.train()


def train(size: Size, implementation: str, batches: Sequence[Batch]) -> Run:
    device = batches[0]["input_ids"].device
    model = new_model(size, implementation, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    losses, times = [], []
    for batch in batches:
        synchronize(device)
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        synchronize(device)
        times.append((time.perf_counter() - start) * 1e3)
        losses.append(loss.item())
    return Run(torch.tensor(losses, dtype=torch.float64), statistics.median(times[WARM_UP_STEPS:]))


def other_kernel(size: Size, batch: Batch) -> SDPBackend:
    """One that takes a mask, and that PyTorch does not choose by itself."""
    device = batch["input_ids"].device
    if device.type == "cpu":
        return SDPBackend.MATH
    q = torch.empty(1, size.heads, size.tokens, size.dim, dtype=size.dtype, device=device)
    mask = torch.ones(1, 1, size.tokens, size.tokens, dtype=torch.bool, device=device)
    chosen = torch._fused_sdp_choice(q.requires_grad_(), q, q, mask)
    cudnn, efficient = SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    return efficient if chosen == cudnn.value else cudnn


def compare(layout: str, size: Size, steps: int, device: torch.device) -> bool:
    """Prints one layout's table, and says whether the loss curves agree."""
    torch.manual_seed(1)
    batches = [
        {name: x.to(device) for name, x in LAYOUTS[layout](size).items()} for _ in range(steps)
    ]
    kernel = other_kernel(size, batches[0])
    noise_name = f"sdpa, {kernel.name.lower()}"
    contenders: dict[str, tuple[str, AbstractContextManager[Any]]] = {
        "attnkit": (attnkit.transformers.NAME, nullcontext()),
        "sdpa": ("sdpa", nullcontext()),
        noise_name: ("sdpa", sdpa_kernel(kernel)),
    }
    runs = {}
    for name, (implementation, context) in contenders.items():
        with context:
            runs[name] = train(size, implementation, batches)

    sdpa = runs["sdpa"]
    print(f"\n{layout}: batches of {list(batches[0]['input_ids'].shape)}, {steps} steps")
    titles = ("ms a step", "speed-up", "first loss", "last loss", "most off sdpa")
    print(f"{'':26}" + "".join(f"{title:>15}" for title in titles))
    for name, run in runs.items():
        print(
            f"{name:26}{run.step_ms:15.1f}{sdpa.step_ms / run.step_ms:14.2f}x"
            f"{run.losses[0]:15.5f}{run.losses[-1]:15.5f}{run.distance_from(sdpa):15.1e}"
        )
    # Two kernels may happen to agree better than a loss of this dtype can be told apart.
    resolution = torch.finfo(size.dtype).eps * float(sdpa.losses.max()) / NOISE_FACTOR
    allowed = NOISE_FACTOR * max(runs[noise_name].distance_from(sdpa), resolution)
    agrees = runs["attnkit"].distance_from(sdpa) <= allowed
    print(f"attnkit's curve is {'within' if agrees else 'NOT within'} {allowed:.1e} of sdpa's")
    return agrees


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.llama_training", description=__doc__)
    add = parser.add_argument
    add("--device", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--tokens", type=int, help="in each row; default: 8192, or 512 on a CPU")
    add("--steps", type=int, default=50, help="default: 50")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    size = SIZES[args.device]
    if args.tokens is not None:
        size = replace(size, tokens=args.tokens)
    if size.tokens < 16 or args.steps <= WARM_UP_STEPS:
        parser.error(f"--tokens must be at least 16 and --steps more than {WARM_UP_STEPS}")

    attnkit.transformers.register()
    device = torch.device(args.device)
    print(", ".join(f"{name} {value}" for name, value in describe_environment(device).items()))
    print(
        f"{size.layers} layers, {size.heads} heads of {size.dim} on {size.kv_heads} KV heads, "
        f"{size.dtype}. A step is the forward, the backward and AdamW; its time is the median."
    )
    agreements = [compare(layout, size, args.steps, device) for layout in LAYOUTS]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
