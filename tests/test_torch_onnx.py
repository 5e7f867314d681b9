"""Exported ONNX models, run by ONNX Runtime against the reference."""

import pytest
import torch

import attnkit
from attnkit import masks
from mask_cases import COMBINATIONS, KINDS, Draw
from reference import reference_attention
from targets import ONE_CPU, on

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def exported(function, *arrays, **options):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    return torch.onnx.export(Model().eval(), arrays, dynamo=True, verbose=False, **options)


def check(found, expected):
    torch.testing.assert_close([x.double() for x in found], [*expected], rtol=1e-4, atol=1e-4)


def plain(*arrays, **options):
    return reference_attention(*(x.double() for x in arrays), **options)


@on(ONE_CPU)
def test_every_kind_of_mask(target):
    arrays, draw = target.qkv(40, 50, heads=4, kv_heads=2), Draw(target, 40, 50, heads=4)
    cases = [make(draw) for make in (KINDS | COMBINATIONS).values()]
    model = exported(lambda *x: [attnkit.attention(*x, mask=each.mask) for each in cases], *arrays)
    check(model(*arrays), [plain(*arrays, sees=each.sees)[0] for each in cases])


@on(ONE_CPU)
def test_modifiers_and_rows_that_see_no_key(target):
    arrays = target.qkv(9, 7, heads=4, kv_heads=2)
    shifted = {"causal": True, "alibi_slopes": target.randn(4).abs(), "bias": target.randn(9, 7)}
    capped, sinks = {**shifted, "softcap": 2.0, "scale": 0.3}, target.randn(4)

    def attend(*x):
        return (
            attnkit.attention(*x, **shifted),
            *attnkit.attention(*x, **capped, return_lse=True),
            *attnkit.attention(*x, causal=True, sinks=sinks, return_lse=True),
            attnkit.attention(*x, **capped, return_max_logit=True)[1],
        )

    expected = [
        plain(*arrays, **shifted)[0],
        *plain(*arrays, **capped),
        *plain(*arrays, causal=True, sinks=sinks.double()),
        attend(*arrays)[-1].double(),
    ]
    check(exported(attend, *arrays)(*arrays), expected)


@on(ONE_CPU)
def test_lengths_may_be_dynamic_and_the_drop_in_becomes_one_node(target):
    def attend(*x):
        heads_first = (each.transpose(1, 2) for each in x)
        out = attnkit.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
        return out, attnkit.attention(*x, mask=masks.window(3))

    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    model = exported(attend, *target.qkv(9), dynamic_shapes=[sizes] * 3, opset_version=23)
    assert [node.op_type for node in model.model.graph].count("Attention") == 2
    arrays = target.qkv(21, batch=3)
    window = plain(*arrays, causal=True, sees=lambda at: at.j >= at.p - 3)
    check(model(*arrays), [plain(*arrays, causal=True)[0], window[0]])


@on(ONE_CPU)
def test_a_routed_model(target):
    layer, arrays = torch.nn.MultiheadAttention(64, 2).requires_grad_(False), target.packed_qkv(5)
    with attnkit.route_sdpa():
        model = exported(lambda *x: layer(*x, need_weights=False)[0], *arrays)
    check(model(*arrays), [layer(*arrays)[0].double()])


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("name", "attend"),
    [
        ("linear_attention", attnkit.linear_attention),
        ("dropout_p", lambda *x: attnkit.attention(*x, dropout_p=0.5)),
    ],
)
def test_what_onnx_cannot_say_is_named(target, name, attend):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{name}: has no form in ONNX"):
        exported(attend, *target.qkv(5))
