"""FlashMLA's fp8 rows in `mla_decode`: 512 e4m3, a scale for each 128 of them, and 64 bf16."""

import pytest
import torch

import attnkit
from cache_cases import FP8, bits
from latent_serving_cases import LatentServingCase
from mask_cases import Draw, selected, window
from selected_cases import random_indices
from targets import Target, on

CPU, GPU, SM80 = (Target(backend, "bf16", 576) for backend in ("cpu", "cuda", "sm80"))
EVERY = [*(Target(isa, "bf16", 576) for isa in ("generic", "avx2", "avx512", "amx")), GPU, SM80]


class ScaledRowsCase(LatentServingCase):
    """With `exact`, the scales are powers of two, so that no kernel rounds a latent."""

    def __init__(self, *sizes, exact=True, **settings):
        super().__init__(*sizes, **settings)
        latent, rope = self.contents[0].view(torch.bfloat16).split([512, 64], -1)
        runs = latent.float().unflatten(-1, (4, 128))
        powers = -6 * torch.rand_like(runs[..., :1])
        scales = 2 ** (powers.round() if exact else powers)
        stored = (runs / scales).clamp(-448, 448).to(FP8)
        latent.copy_((stored.float() * scales).flatten(-2))
        parts = stored.flatten(-2), scales.flatten(-2), rope.contiguous()
        rows = torch.cat([part.view(torch.uint8) for part in parts], -1)[:, :, 0]
        rows[bits(self.arguments["cache"])[..., 0] == self.nan] = 0xFF
        self.arguments["cache"] = rows.view(FP8)


MASKS = {
    "none": lambda target, rows: None,
    "window": lambda target, rows: window(70),
    "planned": lambda target, rows: window(70) | Draw(target, rows[-1], 0).first_keys(4),
    "selected": lambda target, rows: selected(random_indices(target, 300, *rows, 150)),
    "selected_or_window": lambda target, rows: MASKS["selected"](target, rows) | window(9),
}


def options_of(target, mask, *rows):
    case = MASKS[mask](target, rows)
    return {} if case is None else case.options


@on(EVERY)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("heads", [4, 32])
def test_steps(target, mask, heads):
    ScaledRowsCase(target, [300, 0, 65], heads=heads, **options_of(target, mask, 3, 1, 1)).check()


@on([GPU])
@pytest.mark.parametrize("mask", ["none", "selected"])
@pytest.mark.parametrize("heads", [16, 64, 128])
@pytest.mark.parametrize("page_size", [None, 1, 64])
def test_heads_and_pages(target, mask, heads, page_size):
    options = options_of(target, mask, 3, 1, 2)
    ScaledRowsCase(target, [300, 2, 129], 2, heads=heads, page_size=page_size, **options).check()


@pytest.mark.sanitizer
@on([CPU, GPU, SM80])
@pytest.mark.parametrize("mask", MASKS)
def test_a_mixed_batch_with_sinks_up_to_the_last_slot(target, mask):
    options = options_of(target, mask, 1, 23) | {"sinks": target.randn(4, dtype=torch.float32) + 4}
    sizes = {"heads": 4, "capacity": 256, "spare_pages": 0}
    ScaledRowsCase(target, [256, 30, 9], [1, 20, 2], **sizes, **options).check()


@on([CPU, GPU])
@pytest.mark.parametrize("mask", ["none", "selected"])
def test_any_scales(target, mask):
    """Kernels may round a scaled latent in their own ways, which moves lse."""
    case = ScaledRowsCase(target, [300], exact=False, **options_of(target, mask, 1, 1, 1))
    plain = case.run(cache=case.contents[0].view(torch.bfloat16)[:, :, 0])
    torch.testing.assert_close(case.run(), plain, rtol=0, atol=0.03 if target.on_gpu else 0)


@on([CPU, GPU])
def test_pages_with_room_between_them(target):
    case = ScaledRowsCase(target, [100, 40], heads=4)
    rows = bits(case.arguments["cache"])
    spaced = rows.new_zeros(len(rows), 17, 672)[:, 1:, 16:].copy_(rows)
    case.check(case.run(cache=spaced.view(FP8)))


@on([CPU])
def test_bad_arguments(target):
    case = ScaledRowsCase(target, [20], page_size=None, heads=1)
    q, cache = case.arguments["q"], case.arguments["cache"]
    wider = torch.zeros(1, 25, 1312).to(FP8)
    for error, message, changes in [
        (TypeError, "q: expected dtype bfloat16 with fp8 rows of 656", {"q": q.half()}),
        (ValueError, "rank: expected 512 with fp8 rows", {"rank": 256}),
        (ValueError, "cache_scale: expected no scale with fp8 rows", {"cache_scale": 0.5}),
        (ValueError, "cache: expected contiguous rows", {"cache": wider[..., 8:664]}),
        (ValueError, "cache: expected contiguous rows", {"cache": wider[..., ::2]}),
        (ValueError, "cache: expected width 576", {"cache": cache.bfloat16()}),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            case.run(**changes)
    # The last bytes of the cache, and as many after it.
    memory = torch.zeros(27 * 656, dtype=torch.uint8)
    out = memory[25 * 656 - 16 :][:1024].view(torch.bfloat16).view(1, 1, 1, 512)
    cache = memory[: 25 * 656].view(FP8).view(1, 25, 656)
    with pytest.raises(ValueError, match=r"^out: expected memory of its own"):
        attnkit.mla_decode(**case.arguments | {"cache": cache, "out": out})
