"""What the tests of FlashAttention's two decoding steps share."""

import torch


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def turned(x, positions, step):
    """`[tokens, heads, dim]` times each position's complex numbers."""
    if "rotary_cos" not in step:
        return x
    turns = torch.complex(step["rotary_cos"].double(), step["rotary_sin"].double())[positions]
    pairs = torch.arange(turns.shape[1], device=x.device)
    interleaved = step.get("rotary_interleaved", True)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    wide = x.to(torch.float64, copy=True)
    product = torch.complex(wide[..., real], wide[..., imaginary]) * turns[:, None]
    wide[..., real], wide[..., imaginary] = product.real, product.imag
    return wide.to(x.dtype)
