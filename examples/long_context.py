"""Trains a small byte-level model on one sequence that is split between processes.

    torchrun --standalone --nproc-per-node 2 examples/long_context.py

It has one layer of each kind in attnkit.distributed, and uses NCCL on GPUs or gloo on CPUs. The
first step's loss and gradients are compared with those of one process on the whole sequence.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import attnkit
from attnkit import distributed

TEXT = Path(__file__).with_name("alice.txt")
HEAD_DIM = 64
LEARNING_RATE = 0.5
# The largest error, as a share of the largest value. GPUs compute in bf16.
TOLERANCE = {"cpu": 1e-4, "cuda": 5e-2}

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attentions(sharded: bool, heads: int, device: torch.device) -> list[Attend]:
    """The only part of the model that knows whether the sequence is split."""
    slope = 2.0 ** -torch.linspace(1, 6, heads, device=device)

    def linear(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attend = distributed.linear_attention if sharded else attnkit.linear_attention
        out: Tensor = attend(q, k, v, slope=slope, scale=1 / HEAD_DIM)[0]
        return out

    return [
        partial(distributed.ring_attention if sharded else attnkit.attention, causal=True),
        partial(distributed.ulysses_attention if sharded else attnkit.attention, causal=True),
        linear,
    ]


class Model(nn.Module):
    def __init__(self, heads: int, length: int, layers: int = 3) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.norm = nn.RMSNorm(width, elementwise_affine=False)
        self.to_qkv = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))
        self.to_logits = nn.Linear(width, 256)

    def forward(
        self, tokens: Tensor, positions: Tensor, labels: Tensor, layers: Sequence[Attend]
    ) -> Tensor:
        """The mean loss of these tokens."""
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            x = self.tokens(tokens) + self.positions(positions)
            for to_qkv, attend in zip(self.to_qkv, layers, strict=True):
                q, k, v = to_qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
                x = x + attend(q, k, v).flatten(2)
            return cross_entropy(self.to_logits(self.norm(x)).flatten(0, 1), labels.flatten())


def take_gradients(model: nn.Module) -> Tensor:
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return gradients


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(tokens_each: int, steps: int, device: torch.device) -> bool:
    """Returns whether the first step agrees with one process."""
    heads = dist.get_world_size()  # ulysses_attention needs a multiple of the ranks
    length = tokens_each * dist.get_world_size()
    text = torch.tensor(list(TEXT.read_bytes()), device=device)
    positions = torch.arange(length, device=device)[None]
    # Labels are shifted before the split: a shard's neighbouring tokens may be far apart.
    whole = text[positions % len(text)], positions, text[(positions + 1) % len(text)]
    own = [distributed.shard(x) for x in whole]

    torch.manual_seed(0)
    model = Model(heads, length).to(device)
    expected_loss = model(*whole, attentions(False, heads, device))
    expected_loss.backward()
    expected = take_gradients(model)

    # It averages the ranks' gradients, which suits a loss that is the mean over a rank's tokens.
    replicas, layers = DistributedDataParallel(model), attentions(True, heads, device)

    def loss_and_backward() -> Tensor:
        loss = replicas(*own, layers)
        loss.backward()
        mean: Tensor = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean

    loss_error = (loss_and_backward() / expected_loss.detach() - 1).abs()
    gradient_error = (take_gradients(model) - expected).abs().max() / expected.abs().max()
    report(f"{length} tokens on {dist.get_world_size()} ranks, over {dist.get_backend()}")
    report(f"differences from one process: loss {loss_error:.1e}, gradients {gradient_error:.1e}")

    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(steps):
        report(f"step {step}: loss {loss_and_backward():.3f}")
        optimizer.step()
        optimizer.zero_grad()
    return bool(loss_error.maximum(gradient_error) <= TOLERANCE[device.type])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=1024, help="for each rank; an even number")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--cpu", action="store_true", help="even where there are GPUs")
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.tokens % 2:
        parser.error(f"--tokens: expected a positive even number, got {arguments.tokens}")
    if not dist.is_torchelastic_launched():
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")

    if arguments.cpu or not torch.cuda.is_available():
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    else:
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            parser.error("NCCL needs a GPU for each process: start fewer, or pass --cpu")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    agrees = train(arguments.tokens, arguments.steps, device)
    dist.barrier()
    dist.destroy_process_group()
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
