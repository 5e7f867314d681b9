"""The mask that a model gets equals eager's under any operation, and is small until it is used."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnkit
from compiling import compiled, fresh_compiler  # noqa: F401
from graphs import capture
from targets import ONE_GPU, on
from transformers_cases import (
    CPU,
    FP32_TOLERANCE,
    attend,
    padding_mask,
    random_tokens,
    relative_error,
    small_config,
    small_model,
)

masking = pytest.importorskip("transformers.masking_utils")

OLD_COMPILER = torch.__version__ < "2.16"
LENGTH = 11
LONG = 400  # Its square is larger than any of a small model's own tensors.
BIAS = torch.ones(LENGTH, requires_grad=True)


def make(implementation, real):
    config = small_config("mistral")
    config._attn_implementation = implementation
    return lambda: masking.create_sliding_window_causal_mask(
        config, torch.empty(3, LENGTH, 0), real, None
    )


@pytest.fixture(params=["absent", "holes"])
def makers(request):
    attnkit.transformers.register()
    real = None if request.param == "absent" else padding_mask("holes", LENGTH)
    return make("attnkit", real), make("eager", real)


def assigned(mask):
    mask[:, :, 3] = 0
    return mask


def written_through_a_view(mask):
    mask[:, :, -2:].fill_(1)
    return mask


def viewed_then_written(mask):
    view = mask[:, :, -2:]
    mask.clamp_(min=-3)
    return view


def cloned_then_written(mask):
    clone = mask.clone()
    clone.clamp_(min=-3)
    return torch.stack([mask, clone])


def written_as_a_result(mask):
    torch.clamp(mask + 0, min=-2, out=mask)
    return mask


def saved_and_loaded(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "last rows": lambda mask: mask[:, :, -3:, :],
    "first rows": lambda mask: mask[:, :, :3],
    "keys": lambda mask: mask[..., 2:],
    "one row of the batch": lambda mask: mask[1],
    "indexed": lambda mask: mask[torch.tensor([2, 0])],
    "compared": lambda mask: mask == 0,
    "added": lambda mask: torch.ones(LENGTH) + mask,
    "joined": lambda mask: torch.cat([mask, mask], dim=-1),
    "padded": lambda mask: torch.nn.functional.pad(mask, (1, 0)),
    "expanded": lambda mask: mask.expand(-1, 2, -1, -1),
    "transposed": lambda mask: mask.mT,
    "to booleans": lambda mask: mask.to(torch.bool),
    "to half": lambda mask: mask.half(),
    "detached": lambda mask: mask.detach().contiguous(),
    "like": lambda mask: torch.ones_like(mask) + mask.new_ones(mask.size(-1)),
    "type of another": lambda mask: mask.type_as(torch.ones(1, dtype=torch.float64)),
    "another's type": lambda mask: torch.ones(2, dtype=torch.int32).to(mask),
    "a learned bias": lambda mask: BIAS + mask,
    "in sdpa": lambda mask: torch.nn.functional.scaled_dot_product_attention(
        *[torch.eye(LENGTH).expand(3, 1, -1, -1)] * 3, attn_mask=mask
    ),
    "maximum": lambda mask: mask.max(-1).values,
}
WRITES = [assigned, written_through_a_view, viewed_then_written, cloned_then_written]
WRITES = {write.__name__: write for write in WRITES}
UNTRACEABLE = {
    "out": written_as_a_result,
    "reshaped in place": lambda mask: mask.squeeze_(1),
    "numpy": lambda mask: torch.from_numpy(mask.numpy()),
    "list": lambda mask: torch.tensor(mask.tolist()),
    "dlpack": torch.from_dlpack,
    "tensor": lambda mask: torch.as_tensor(mask).data,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "save": saved_and_loaded,
    "printed": lambda mask: torch.tensor(list(f"{mask}{mask!r}".encode())),
    "rows": lambda mask: torch.stack(list(mask)),
    "vmap": lambda mask: torch.vmap(lambda row: row.clamp(min=-1))(mask),
}


def each(operations):
    return pytest.mark.parametrize("operation", operations.values(), ids=operations)


@each(READS | WRITES | UNTRACEABLE)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_operation_gives_eagers_result(operation, mode, makers):
    with mode():
        ours, eager = (operation(maker()) for maker in makers)
    torch.testing.assert_close(ours + 0, eager + 0, rtol=0, atol=0)


@each(READS | WRITES)
def test_in_the_graph_that_made_the_mask(operation, makers):
    ours = compiled(lambda: operation(makers[0]()) + 0)()
    torch.testing.assert_close(ours, operation(makers[1]()) + 0, rtol=0, atol=0)


@each(READS)
def test_in_a_graph_that_is_given_the_mask(operation, makers):
    ours = compiled(lambda mask: operation(mask) + 0)(makers[0]())
    torch.testing.assert_close(ours, operation(makers[1]()) + 0, rtol=0, atol=0)


def test_a_graph_that_would_lose_a_write_is_refused(makers):
    with pytest.raises(Exception, match="write to a clone"):
        compiled(assigned)(makers[0]())


@each({"as it is": lambda mask: mask, "last rows": READS["last rows"], "assigned": assigned})
@pytest.mark.parametrize("graph", ["none", "makes it", "takes it", "returns it"])
def test_attention_uses_what_was_done_to_the_mask(operation, graph, makers):
    expected = operation(makers[1]())
    q, k, v = CPU.qkv(expected.shape[2], LENGTH, batch=3)

    def run(mask):
        return attend(q, k, v, mask)

    attempt = {
        "none": lambda: run(operation(makers[0]())),
        "makes it": compiled(lambda: run(operation(makers[0]()))),
        "takes it": lambda: compiled(run)(operation(makers[0]())),
        "returns it": lambda: run(compiled(lambda: operation(makers[0]()))()),
    }[graph]
    if OLD_COMPILER and operation is assigned and graph == "makes it":
        with pytest.raises(Exception, match="use masked_fill"):
            attempt()
        return
    out, sees_a_key = attempt(), (expected == 0).any(3)[:, 0]
    assert relative_error(out[sees_a_key], run(expected)[sees_a_key]) < FP32_TOLERANCE


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor:
                self.numel = max(self.numel, x.untyped_storage().nbytes() // x.element_size())
        return result


def largest_in(graph):
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    return max(x.numel() for x in values if isinstance(x, torch.Tensor))


@pytest.mark.parametrize("use", ["plain", "checkpointed", "reentrant", "static cache"])
def test_a_mask_that_is_passed_on_stays_small(use):
    model, real = small_model("gemma2"), padding_mask("holes", LONG)[1:2]
    inputs = {"input_ids": random_tokens(1, LONG), "attention_mask": real}
    if use in ("checkpointed", "reentrant"):
        model.train().gradient_checkpointing_enable({"use_reentrant": use == "reentrant"})
    with Largest() as largest:
        if use == "static cache":
            model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
        else:
            model(**inputs).logits.sum().backward()
    assert LONG < largest.numel < LONG * LONG


@pytest.mark.parametrize("use", ["whole", "checkpointed", "by layer"])
# transformers' own layers have side effects.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_it_stays_small_when_compiled(use):
    from torch._dynamo.backends.common import aot_autograd

    model, sizes = small_model("llama").train(), []
    tokens, real = random_tokens(1, LONG), padding_mask("holes", LONG)[1:2]

    def run():
        logits = model(tokens, attention_mask=real, use_cache=False).logits[real.bool()]
        model.zero_grad()
        logits.square().sum().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    def measure(module, _):
        sizes.append(largest_in(module.graph))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    expected = run()
    if use == "checkpointed":
        model.gradient_checkpointing_enable()
    for part in model.model.layers if use == "by layer" else [model]:
        part.compile(fullgraph=True, backend=aot_autograd(fw_compiler=measure))
    assert relative_error(run(), expected) < FP32_TOLERANCE
    assert LONG < max(sizes) < LONG * LONG


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_is_small_and_takes_other_masks(strict):
    model = small_model("llama" if OLD_COMPILER and strict else "gemma2")
    tokens = random_tokens(1, LONG)
    options = {"attention_mask": torch.ones_like(tokens), "use_cache": False}
    program = torch.export.export(model, (tokens,), options, strict=strict)
    assert largest_in(program.run_decompositions().graph) < LONG * LONG

    options["attention_mask"] = real = padding_mask("holes", LONG)[1:2]
    ours = program.module()(tokens, **options).logits[real.bool()]
    model.set_attn_implementation("eager")
    assert relative_error(ours, model(tokens, **options).logits[real.bool()]) < FP32_TOLERANCE


@on(ONE_GPU)
@pytest.mark.parametrize("changes", ["attention_mask", "position_ids"])
@torch.no_grad()
def test_a_cuda_graph_follows_its_inputs(changes, target):
    model, tokens = small_model("gemma2", target), random_tokens(3, LENGTH, "cuda")
    positions = torch.arange(LENGTH, device="cuda").repeat(3, 1)
    inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": positions}
    graph, logits = capture(lambda: model(tokens, **inputs, use_cache=False).logits)
    before = model(tokens, **inputs).logits.float()
    new = {"attention_mask": padding_mask("holes", LENGTH), "position_ids": positions % 4}
    inputs[changes].copy_(new[changes])
    graph.replay()
    expected = model(tokens, **inputs).logits.float()
    assert relative_error(logits, expected) < relative_error(before, expected) / 10
