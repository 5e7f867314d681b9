"""The operation behind the rotary embedding of `flash_attn_with_kvcache`."""

import pytest
import torch

from attnkit._ops.rotary import rotary_step
from attnkit.compat.flash_attn import flash_attn_with_kvcache
from compiling import compiled, fresh_compiler  # noqa: F401
from fences import fences
from layouts import LAYOUTS, inside_nans
from targets import DTYPES, EACH_DEVICE, ONE_CPU, ONE_GPU, Target, on
from test_compat_flash_attn_kvcache import check_step, make_step, turned
from test_compile import Recorder

EVERY = [Target("cpu", dtype, 37) for dtype in DTYPES]
EVERY += [Target("cuda", "bf16", 128), Target("cuda", "fp16", 257), Target("cuda", "fp32", 37)]
POSITIONS = 40


def draw(target, lengths=(5, 0, 33), q_len=3, new=2, pairs=8, table_dtype=None, **settings):
    angles = target.randn(POSITIONS, pairs, dtype=torch.float32) * 9
    return {
        "q": target.randn(len(lengths), q_len, 5, target.dim),
        "k": target.randn(len(lengths), new, 2, target.dim),
        "rotary_cos": angles.cos().to(table_dtype or target.dtype),
        "rotary_sin": angles.sin().to(table_dtype or target.dtype),
        "cache_seqlens": target.indices(lengths, torch.int64),
        "interleaved": False,
        "queries_advance": True,
    } | settings


def check(step, results=None):
    """Each element is within one rounding of its fp64 value. Returns the checked lengths."""
    *arrays, lengths = results or rotary_step(**step)
    tables = step | {"rotary_interleaved": step["interleaved"]}
    for name, got, advances in zip("qk", arrays, (step["queries_advance"], True), strict=True):
        given = step[name]
        assert (got.shape, got.dtype) == (given.shape, given.dtype)
        steps = torch.arange(given.shape[1], device=given.device) * advances
        for b, length in enumerate(step["cache_seqlens"].clamp(0, POSITIONS)):
            exact = turned(given[b].double(), (length + steps).clamp(max=POSITIONS - 1), tables)
            sums = torch.finfo(torch.promote_types(got.dtype, torch.float32)).eps * 16
            rounding = torch.finfo(got.dtype).eps / 2
            torch.testing.assert_close(got[b].double(), exact, rtol=rounding, atol=sums)
    return lengths.tolist()


@on(EVERY)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("queries_advance", [False, True])
def test_any_number_of_pairs(target, interleaved, queries_advance):
    for pairs in 0, 1, 7, target.dim // 2:
        step = draw(target, pairs=pairs, interleaved=interleaved, queries_advance=queries_advance)
        assert check(step) == [5, 0, 33]


@on(EACH_DEVICE)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_tables_and_keys_of_their_own_dtype(target, dtype):
    step = draw(target, table_dtype=dtype)
    check(step | {"k": step["k"].half(), "rotary_sin": step["rotary_sin"].float()})


@on(EACH_DEVICE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(target, layout):
    step = draw(target)
    step |= {name: LAYOUTS[layout](step[name]) for name in "qk"}
    step["rotary_cos"] = inside_nans(step["rotary_cos"].T, 1, padding=(1, 3)).T
    step["cache_seqlens"] = step["cache_seqlens"].int().repeat_interleave(2)[::2]
    assert check(step) == [5, 0, 33]


@on(EACH_DEVICE)
@pytest.mark.parametrize(
    ("batch", "q_len", "new"), [(0, 1, 1), (3, 0, 2), (3, 2, 0), (300, 0, 0), (150, 36, 36)]
)
def test_no_rows_and_more_than_a_grid_holds(target, batch, q_len, new):
    lengths = [b % 5 for b in range(batch)]
    assert check(draw(target, lengths, q_len, new)) == lengths


WILD = [37, 38, 39, 40, 2**63 - 1, 2**32 + 1, -1, -(2**63)]


@pytest.mark.sanitizer
@on(EACH_DEVICE)
@pytest.mark.parametrize("queries_advance", [False, True])
def test_positions_off_the_tables_fail_their_sequence(target, queries_advance):
    step = draw(target, WILD, queries_advance=queries_advance)
    for name in "rotary_cos", "rotary_sin":
        step[name] = inside_nans(step[name], 64)
    assert check(step) == [37, -1 if queries_advance else 38, *[-1] * 5, -(2**63)]


@on(ONE_GPU)
@pytest.mark.parametrize("side", ["before", "after"])
def test_no_access_strays(target, side):
    step = draw(target, WILD, pairs=target.dim // 2)
    with fences(side) as fenced:
        check(
            step,
            rotary_step(**{n: fenced(x) if torch.is_tensor(x) else x for n, x in step.items()}),
        )


@on(ONE_CPU)
def test_bad_arguments(target):
    step = draw(target)
    wide = target.randn(POSITIONS, 33)
    for error, name, changes in [
        (TypeError, "q", {"q": step["q"].int()}),
        (TypeError, "k", {"k": step["k"].int()}),
        (ValueError, "k", {"k": step["k"][:2]}),
        (ValueError, "k", {"k": step["k"][..., :32]}),
        (ValueError, "rotary_cos", {"rotary_cos": wide, "rotary_sin": wide}),
        (ValueError, "rotary_cos", dict.fromkeys(["rotary_cos", "rotary_sin"], wide[:0, :8])),
        (ValueError, "rotary_sin", {"rotary_sin": step["rotary_sin"][1:]}),
        (ValueError, "cache_seqlens", {"cache_seqlens": step["cache_seqlens"][:2]}),
    ]:
        with pytest.raises(error, match=f"^{name}: expected"):
            rotary_step(**step | changes)


@on(EACH_DEVICE)
def test_the_decoding_step_computes_nothing_else(target):
    class Everything(Recorder):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            self.calls.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    step = make_step(target, pairs=4, causal=True)
    step |= {name: step[name][:-1] for name in ("rotary_cos", "rotary_sin")}
    with Everything() as recorder:
        flash_attn_with_kvcache(**step)
    names = [operator.__name__ for operator, _ in recorder.calls]
    assert names == ["rotary_step.default", "append_and_attend.default"]
    torch.library.opcheck(*recorder.calls[0])


@on(EACH_DEVICE)
def test_one_compiled_step_serves_every_length(target):
    attend = compiled(flash_attn_with_kvcache, dynamic=True)
    for q_len, stance in (7, "default"), (11, "fail_on_recompile"):
        step = make_step(target, "paged", pairs=5, q_len=q_len, rotary_interleaved=False)
        step["v_cache"] = step["v_cache"].clone()
        with torch.compiler.set_stance(stance):
            check_step(step, lambda step=step: attend(**step, return_softmax_lse=True))
