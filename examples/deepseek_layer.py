"""A DeepSeek-V3 attention layer on attnkit: prefill, then decode from a paged cache of latents.

Run it to compare the layer with the one in transformers, on the same random weights.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import attnkit

# The largest error, as a share of the largest output.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Config:
    """DeepSeek-V3's sizes, with plain RoPE in place of its long-context scaling."""

    hidden: int = 7168
    heads: int = 128
    q_rank: int = 1536
    rank: int = 512
    dim: int = 128
    rope_dim: int = 64
    v_dim: int = 128
    rope_base: float = 10000.0


class LatentCache:
    """Holds rank + rope_dim numbers for each token, however many heads there are."""

    def __init__(self, like: Tensor, capacity: int, width: int, page_size: int = 64) -> None:
        batch, pages_each = len(like), -(-capacity // page_size)
        self.pages = like.new_empty(batch * pages_each, page_size, width)
        self.table = torch.randperm(len(self.pages), device=like.device).view(batch, -1)
        self.lengths = self.table.new_zeros(batch)

    def next_positions(self, count: int) -> Tensor:
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    def append(self, tokens: Tensor) -> None:
        positions, page_size = self.next_positions(tokens.shape[1]), self.pages.shape[1]
        self.pages[self.table.gather(1, positions // page_size), positions % page_size] = tokens
        self.lengths += tokens.shape[1]


class LatentAttention(nn.Module):
    """Its parameters have the names of those in the published checkpoints."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.q_a_proj = nn.Linear(c.hidden, c.q_rank, bias=False)
        self.q_a_layernorm = nn.RMSNorm(c.q_rank, eps=1e-6)
        self.q_b_proj = nn.Linear(c.q_rank, c.heads * (c.dim + c.rope_dim), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(c.hidden, c.rank + c.rope_dim, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(c.rank, eps=1e-6)
        self.kv_b_proj = nn.Linear(c.rank, c.heads * (c.dim + c.v_dim), bias=False)
        self.o_proj = nn.Linear(c.heads * c.v_dim, c.hidden, bias=False)

    def forward(self, hidden: Tensor, cache: LatentCache | None = None) -> Tensor:
        """Trains, or prefills an empty cache."""
        positions = torch.arange(hidden.shape[1], device=hidden.device)
        q, q_rope, latent, k_rope = self._project(hidden, positions)
        if cache is not None:
            cache.append(torch.cat([latent, k_rope], -1))
        out = attnkit.mla_attention(q, latent, *self._up_weights(), q_rope=q_rope, k_rope=k_rope)
        result: Tensor = self.o_proj(out.flatten(2))
        return result

    def decode(self, hidden: Tensor, cache: LatentCache) -> Tensor:
        c = self.config
        q, q_rope, latent, k_rope = self._project(hidden, cache.next_positions(hidden.shape[1]))
        cache.append(torch.cat([latent, k_rope], -1))
        w_up_k, w_up_v = self._up_weights()
        mixed_latents = attnkit.mla_decode(
            torch.cat([torch.einsum("bshd,rhd->bshr", q, w_up_k), q_rope], -1),
            cache.pages,
            cache.lengths,
            rank=c.rank,
            scale=(c.dim + c.rope_dim) ** -0.5,
            block_table=cache.table,
        )
        out = torch.einsum("bshr,rhd->bshd", mixed_latents, w_up_v)
        result: Tensor = self.o_proj(out.flatten(2))
        return result

    def _up_weights(self) -> tuple[Tensor, Tensor]:
        """Views of one linear layer's weight, each [rank, heads, dim]."""
        c = self.config
        both = self.kv_b_proj.weight.T.view(c.rank, c.heads, c.dim + c.v_dim)
        return both[..., : c.dim], both[..., c.dim :]

    def _project(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        c = self.config
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))).unflatten(-1, (c.heads, -1))
        q, q_rope = q.split([c.dim, c.rope_dim], -1)
        latent, k_rope = self.kv_a_proj_with_mqa(hidden).split([c.rank, c.rope_dim], -1)
        exponents = torch.arange(0, c.rope_dim, 2, device=hidden.device) / c.rope_dim
        angles = positions[..., None] * c.rope_base**-exponents
        q_rope, k_rope = rotate(q_rope, angles[..., None, :]), rotate(k_rope, angles)
        return q, q_rope, self.kv_a_layernorm(latent), k_rope


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turns each pair of neighbouring columns, as a complex number, by its angle."""
    pairs = torch.complex(x[..., 0::2].float(), x[..., 1::2].float())
    return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2).to(x.dtype)


def random_layer(config: Config, dtype: torch.dtype, device: str) -> LatentAttention:
    """Weights that keep unit variance, so that the softmax is far from uniform."""
    with torch.device(device):
        layer = LatentAttention(config)
    for weight in layer.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        else:
            nn.init.uniform_(weight, 0.5, 1.5)
    return layer.to(dtype)


@torch.no_grad()
def prefill_then_decode(layer: LatentAttention, hidden: Tensor, prompt: int) -> Tensor:
    """Takes the first `prompt` tokens at once and the others one at a time."""
    cache = LatentCache(hidden, hidden.shape[1], layer.config.rank + layer.config.rope_dim)
    outputs = [layer(hidden[:, :prompt], cache)]
    outputs += [layer.decode(hidden[:, at, None], cache) for at in range(prompt, hidden.shape[1])]
    return torch.cat(outputs, 1)


@torch.no_grad()
def with_transformers(layer: LatentAttention, hidden: Tensor) -> Tensor:
    """All tokens at once, through transformers' eager attention on the same weights."""
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

    c = layer.config
    config = DeepseekV3Config.from_dict(
        {
            "hidden_size": c.hidden,
            "num_attention_heads": c.heads,
            "num_key_value_heads": c.heads,
            "q_lora_rank": c.q_rank,
            "kv_lora_rank": c.rank,
            "qk_nope_head_dim": c.dim,
            "qk_rope_head_dim": c.rope_dim,
            "v_head_dim": c.v_dim,
            "rope_parameters": {"rope_type": "default", "rope_theta": c.rope_base},
            "attn_implementation": "eager",
        }
    )
    with torch.device("meta"):
        theirs = modeling.DeepseekV3Attention(config, layer_idx=0)
    theirs.load_state_dict(layer.state_dict(), assign=True)
    length = hidden.shape[1]
    positions = torch.arange(length, device=hidden.device)[None]
    rotation = modeling.DeepseekV3RotaryEmbedding(config).to(hidden.device)(hidden, positions)
    causal = hidden.new_full((1, 1, length, length), -torch.inf).triu(1)
    result: Tensor = theirs(hidden, rotation, causal)[0]
    return result


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).abs().max() / expected.abs().max())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=Config.heads)
    parser.add_argument("--prompt", type=int, default=120, help="tokens to prefill")
    parser.add_argument("--steps", type=int, default=16, help="tokens to decode")
    args = parser.parse_args(argv)
    if min(args.heads, args.prompt, args.steps) < 1:
        parser.error("--heads, --prompt and --steps must be at least 1")

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    config = Config(heads=args.heads)
    layer = random_layer(config, dtype, device)
    hidden = torch.randn(2, args.prompt + args.steps, config.hidden, dtype=dtype, device=device)
    ours = prefill_then_decode(layer, hidden, args.prompt)
    try:
        theirs, judge = with_transformers(layer, hidden), "transformers"
    except ModuleNotFoundError:
        theirs, judge = layer(hidden).detach(), "one long prefill (transformers is not installed)"

    print(f"{config.heads} heads in {dtype} on {device}, against {judge}")
    errors = []
    for name, tokens in (("prefill", slice(args.prompt)), ("decode", slice(args.prompt, None))):
        errors.append(relative_error(ours[:, tokens], theirs[:, tokens]))
        print(f"{name}: the largest difference is {errors[-1]:.1e} of the largest output")
    expanded = config.heads * (config.dim + config.rope_dim + config.v_dim)
    print(f"The cache holds {config.rank + config.rope_dim} numbers a token, not {expanded}.")
    return 0 if all(error <= TOLERANCE[dtype] for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
