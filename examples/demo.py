"""Runs a pretrained language model with attnkit as its attention, beside the stock model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from attention_timing import record_layers, time_attention
from pretrained import TEXT, load_chosen, model_parser, use_attention
from torch import Tensor

import attnkit.transformers


@dataclass(frozen=True)
class TrainingStep:
    loss: float
    logits: Tensor
    gradients: list[Tensor]


@dataclass(frozen=True)
class Difference:
    """How far one training step is from the stock model's. Errors are relative, in the 2-norm."""

    loss: float
    logits: float
    gradients: float
    same_prediction: float


@dataclass(frozen=True)
class Outcome:
    prompt: str
    continuation: str
    stock_continuation: str
    stock_loss: float
    ours: Difference
    eager: Difference
    attention_ms: dict[str, dict[str, float]]


def training_step(model: Any, implementation: str, tokens: Tensor) -> TrainingStep:
    use_attention(model, implementation)
    logits = model(tokens, use_cache=False).logits[0].float()
    loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[0, 1:])
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return TrainingStep(loss.item(), logits.detach(), list(gradients))


def difference(step: TrainingStep, stock: TrainingStep) -> Difference:
    def relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
        pairs = [(a.float(), e.float()) for a, e in zip(actual, expected, strict=True)]
        error = math.hypot(*(float((a - e).norm()) for a, e in pairs))
        return error / math.hypot(*(float(e.norm()) for _, e in pairs))

    return Difference(
        step.loss,
        relative_error([step.logits], [stock.logits]),
        relative_error(step.gradients, stock.gradients),
        float((step.logits.argmax(-1) == stock.logits.argmax(-1)).float().mean()),
    )


def continue_text(model: Any, implementation: str, tokens: Tensor, new_tokens: int) -> Tensor:
    use_attention(model, implementation)
    generated: Tensor = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=new_tokens,
        do_sample=False,
        no_repeat_ngram_size=4,  # Greedy decoding of a small model soon goes in circles.
        pad_token_id=model.config.eos_token_id,
    )
    return generated[0, tokens.shape[1] :]


def run(model: Any, tokenizer: Any, prompt_tokens: int, new_tokens: int) -> Outcome:
    attnkit.transformers.register()
    ours = attnkit.transformers.NAME
    encoded = tokenizer(TEXT.read_text(), truncation=True, max_length=prompt_tokens)
    tokens = torch.tensor([encoded.input_ids], device=model.device)

    print(f"Continuing {tokens.shape[1]} tokens of Alice's Adventures in Wonderland", flush=True)
    continuation = continue_text(model, ours, tokens, new_tokens)
    stock_continuation = continue_text(model, "sdpa", tokens, new_tokens)
    print("Comparing logits and gradients", flush=True)
    stock = training_step(model, "sdpa", tokens)
    our_difference = difference(training_step(model, ours, tokens), stock)
    eager_difference = difference(training_step(model, "eager", tokens), stock)
    print("Timing attention", flush=True)
    return Outcome(
        tokenizer.decode(tokens[0]),
        tokenizer.decode(continuation),
        tokenizer.decode(stock_continuation),
        stock.loss,
        our_difference,
        eager_difference,
        time_attention(record_layers(model, tokens)),
    )


def show(outcome: Outcome) -> None:
    same = outcome.continuation == outcome.stock_continuation
    print(f"\nPrompt ends:  {outcome.prompt[-80:]!r}")
    print(f"With attnkit: {outcome.continuation!r}")
    print(f"Stock model:  {'the same' if same else repr(outcome.stock_continuation)}")

    print(f"\nRelative difference from the stock model (SDPA, loss {outcome.stock_loss:.5f}).")
    print("Its own eager attention shows how much rounding alone changes.")
    print(f"{'':22}{'logits':>10}{'gradients':>12}{'same top token':>17}{'loss':>10}")
    for name, d in (("attnkit", outcome.ours), ("stock, eager", outcome.eager)):
        print(
            f"{name:22}{d.logits:10.1e}{d.gradients:12.1e}{d.same_prediction:17.1%}{d.loss:10.5f}"
        )

    print("\nAttention in all layers, wall-clock milliseconds with call overhead included.")
    print(f"{'':22}{'attnkit':>10}{'SDPA':>12}{'speed-up':>17}")
    for name, ms in outcome.attention_ms.items():
        print(
            f"{name:22}{ms['attnkit']:10.3f}{ms['sdpa']:12.3f}{ms['sdpa'] / ms['attnkit']:16.2f}x"
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=975, help="the most prompt tokens to use")
    parser.add_argument("--new-tokens", type=int, default=32, help="how many to generate")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.new_tokens < 1:
        parser.error("--tokens must be at least 2 and --new-tokens at least 1")

    model, tokenizer = load_chosen(args, gpu_dtype=torch.bfloat16)
    positions = getattr(model.config, "max_position_embeddings", math.inf)
    if args.tokens + args.new_tokens > positions:
        parser.error(f"--tokens and --new-tokens add up to more than the model's {positions}")
    show(run(model, tokenizer, args.tokens, args.new_tokens))


if __name__ == "__main__":
    main()
