"""Whether generated tokens are those of the stock model's greedy `generate`."""

from dataclasses import dataclass
from typing import Any

import torch
from pretrained import use_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

# Two logits tie when they are this many times the dtype's epsilon apart, relative to the largest.
TIE_EPSILONS = 2


@dataclass(frozen=True)
class Verdict:
    identical: bool
    acceptable: bool
    explanation: str


# Left to itself SDPA may pick cuDNN, which builds a new plan for every length.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
@torch.no_grad()
def compare_with_stock(
    model: Any, prompt: list[int], generated: list[int], max_new_tokens: int
) -> Verdict:
    use_attention(model, "sdpa")
    tokens = torch.tensor([prompt], device=model.device)
    stock = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=0,  # A batch of one is never padded.
    )[0, len(prompt) :].tolist()
    if generated == stock:
        return Verdict(True, True, f"all {len(stock)} tokens equal the stock model's")
    flips = [i for i, (a, b) in enumerate(zip(generated, stock, strict=False)) if a != b]
    if not flips:
        return Verdict(False, False, f"WRONG: {len(generated)} tokens instead of {len(stock)}")

    # The texts part ways at a flip, so the stock model is fed ours to judge every later token too.
    forced = torch.tensor([prompt + generated], device=model.device)
    logits = model(forced[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
    gaps = logits.amax(-1) - logits.gather(-1, forced[0, len(prompt) :, None])[:, 0]
    rounding = TIE_EPSILONS * torch.finfo(model.dtype).eps * logits.abs().amax(-1)
    tie = model.dtype.itemsize == 2 and bool((gaps <= rounding).all())
    worst = int((gaps / rounding).argmax()) if gaps.any() else flips[0]
    return Verdict(
        False,
        tie,
        f"{'a near-tie' if tie else 'WRONG'}: differs from the stock model's from token "
        f"{flips[0] + 1}. Fed our text, it puts our token {worst + 1}, the worst, "
        f"{gaps[worst]:.3g} below its top logit; rounding explains {rounding[worst]:.3g}",
    )
