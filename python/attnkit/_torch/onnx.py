"""What `torch.onnx.export` records for a call, as ONNX has no operator of attnkit's."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnkit._frameworks import Arrays
from attnkit._operation import Operation
from attnkit._torch import internals
from attnkit.masks._dense import visible_under


def in_standard_operators(operation: Operation, inputs: Arrays) -> Arrays:
    settings = operation.settings
    for name, is_used in (
        (operation.function, operation.name != "attention"),
        ("cu_seqlens_q", "cu_seqlens_q" in inputs),
        ("dropout_p", settings.get("dropout_p")),
    ):
        if is_used:
            raise NotImplementedError(f"{name}: has no form in ONNX; use torch.export")
    q, k = inputs["q"].transpose(1, 2), inputs["k"].transpose(1, 2)
    v = inputs["v"].transpose(1, 2) if "v" in inputs else k[..., : settings["v_dim"]]
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scale, softcap = settings.get("scale"), settings.get("softcap")

    if operation.requested == ("out",) and not softcap and "sinks" not in inputs:
        # From opset 23 on, the exporter makes ONNX's Attention of this.
        attend = torch.ops.aten.scaled_dot_product_attention
        is_square = not internals.is_jit_tracing() and statically_known_true(
            q.shape[2] == k.shape[2]
        )
        is_causal = is_square and settings.get("causal", False)
        if (shift := _shift(operation, inputs, is_causal)) is None:
            return {"out": attend(q, k, v, is_causal=is_causal, scale=scale).transpose(1, 2)}
        shift = shift.to(q.dtype).expand(*shift.shape[:-2], q.shape[2], k.shape[2])
        sees_keys = (shift > -torch.inf).any(-1, keepdim=True)
        return {"out": attend(q, k, v, shift, scale=scale).where(sees_keys, 0).transpose(1, 2)}

    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if (shift := _shift(operation, inputs)) is not None:
        scores = scores + shift.to(wide)
    logits = scores
    if "sinks" in inputs:
        sinks = inputs["sinks"].to(wide)[:, None, None].expand(*scores.shape[:-1], 1)
        logits = torch.cat([scores, sinks], -1)
    sees_keys = logits.amax(-1) > -torch.inf
    lse = logits.logsumexp(-1).where(sees_keys, -torch.inf)
    weights = logits.softmax(-1)[..., : k.shape[2]].where(sees_keys[..., None], 0)
    results = {"out": weights.to(v.dtype) @ v, "lse": lse, "max_logit": scores.amax(-1)}
    return {name: results[name].transpose(1, 2) for name in operation.requested}


def _shift(operation: Operation, inputs: Arrays, may_omit_causal: bool = False) -> Tensor | None:
    """What ALiBi, the bias and the masks add to the scores."""
    q, k, mask = inputs["q"], inputs["k"], operation.mask
    rows = torch.arange(q.shape[1], device=q.device)[:, None]
    keys = torch.arange(k.shape[1], device=q.device)
    distance, terms = rows + (k.shape[1] - q.shape[1]) - keys, []
    if "alibi_slopes" in inputs:
        terms.append(-inputs["alibi_slopes"][..., None, None] * distance.abs())
    if "bias" in inputs:
        terms.append(inputs["bias"])
    if mask is not None:
        nodes = mask.nodes_with(lambda array: array.on(operation.framework, q))
        visible = visible_under(nodes, rows, keys, q.shape[2], _chosen)
        terms.append(torch.where(visible, 0.0, -torch.inf))
    if operation.settings.get("causal") and (terms or not may_omit_causal):
        terms.append(torch.where(distance >= 0, 0.0, -torch.inf))
    return sum(terms[1:], terms[0]) if terms else None


def _chosen(places: Tensor, count: int) -> Tensor:
    flags = places.new_zeros(*places.shape[:-1], count, dtype=torch.int32)
    return flags.scatter(-1, places.long(), 1) > 0
