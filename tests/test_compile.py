"""Every operation as a PyTorch operator: torch.compile, torch.export and dispatch modes."""

import contextlib
import functools

import pytest
import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import attnkit
import attnkit.torch_ops
import linear_cases
import mla_cases
import operation_checks
from attnkit import masks
from attnkit._torch import traced
from cache_cases import CacheCase
from checking import Expected, check_attention, random_d_out
from compiling import compiled, fresh_compiler  # noqa: F401
from mla_cases import forced_form, in_forms  # noqa: F401
from operation_checks import for_checks, wrap_functions
from targets import EACH_DEVICE, ONE_CPU, ONE_GPU, on


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "attnkit":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def splitting_inside(compile_function):
    """The judges' caches are views of one tensor, which the compiled function should get whole."""

    def wrap(function):
        if function is not attnkit.attention_with_cache:
            return compile_function(function)
        step = compile_function(lambda q, kv, **rest: function(q, kv[0], kv[1], **rest))

        def call(q, k_cache, v_cache, **rest):
            both = torch.stack([k_cache, v_cache])
            results = step(q, both, **rest)
            k_cache.copy_(both[0])
            v_cache.copy_(both[1])
            return results

        return call

    return wrap


@on(EACH_DEVICE)
@for_checks()
def test_one_graph_serves_every_length(target, check, monkeypatch):
    wrap_functions(monkeypatch, splitting_inside(functools.partial(compiled, dynamic=True)))
    check(target, 71)
    if check is not operation_checks.dropout:  # whose reference is a second kind of call
        torch.compiler.set_stance("fail_on_recompile")
    try:
        check(target, 93)
    finally:
        torch.compiler.set_stance("default")


@on(EACH_DEVICE)
@for_checks(
    operation_checks.causal,
    operation_checks.appended,
    operation_checks.linear_step,
    operation_checks.delta,
    operation_checks.delta_step,
)
def test_inductor(target, check, monkeypatch):
    wrap_functions(monkeypatch, splitting_inside(functools.partial(compiled, backend="inductor")))
    check(target, 70)


@on(EACH_DEVICE)
@pytest.mark.parametrize("is_old", sorted({torch.__version__ < "2.16", True}))
def test_caches_that_enter_as_views_of_one_tensor_are_right_or_refused(target, is_old, monkeypatch):
    monkeypatch.setattr(traced, "_MISPLACES_COPIES_OF_VIEWS", is_old)
    wrap_functions(monkeypatch, functools.partial(compiled, backend="inductor"))
    case = CacheCase(target, [70, 3], append=True)
    if not is_old:
        case.check()
        return
    with pytest.raises(RuntimeError, match="split it inside the compiled function"):
        case.run()
    case.assert_appended([])


@on(EACH_DEVICE)
@in_forms("expanded")
def test_inductor_gets_the_layouts_that_it_was_promised(target, form, monkeypatch):
    wrap_functions(monkeypatch, functools.partial(compiled, backend="inductor"))
    operation_checks.latent(target, 70)


@on(ONE_GPU)
@for_checks(operation_checks.causal, operation_checks.masked, operation_checks.linear)
def test_cuda_graphs(target, check, monkeypatch):
    def replayed(function):
        graph = torch.compile(function, fullgraph=True, mode="reduce-overhead")

        def step(*arguments, **options):
            torch.compiler.cudagraph_mark_step_begin()
            return graph(*arguments, **options)

        return step

    wrap_functions(monkeypatch, replayed)
    for _ in range(4):
        check(target, 70)


def finite_leaf(trains, x):
    """opcheck takes a NaN for a difference."""
    if not x.is_floating_point():
        return x
    return x.detach().nan_to_num(0, neginf=-9).requires_grad_(trains and x.requires_grad)


@on(EACH_DEVICE)
@for_checks()
def test_opcheck(target, check):
    with Recorder() as recorder:
        check(target, 23)
    assert recorder.calls
    for operator, arguments in dict(recorder.calls).items():
        trains = check in operation_checks.TRAINING and "backward" not in str(operator)
        leaves = tree_map_only(torch.Tensor, functools.partial(finite_leaf, trains), arguments)
        torch.library.opcheck(operator, leaves)


@on(EACH_DEVICE)
def test_masks_made_inside_the_graph_and_outside(target):
    first_keys = masks.row_ends([2] * 40)

    @compiled
    def attend(q, k, v, ids):
        local = masks.window(q.shape[1] // 8) | first_keys | masks.prefix_lm([3, 5])
        mask = masks.documents(ids) & local & masks.dense(ids >= 0)
        return attnkit.attention(q, k, v, mask=mask)

    def sees(at):
        local = ((at.j <= at.i) & (at.i - at.j <= 5)) | (at.j < 3 + 2 * at.b) | (at.j <= at.i)
        return (at.i // 16 == at.j // 16) & local

    q, k, v = target.qkv(40)
    out = attend(q, k, v, torch.arange(40, device=q.device) // 16)
    Expected(q, k, v, torch.ones_like(q), sees=sees).check({"out": out})


@on(EACH_DEVICE)
def test_dropout_draws_afresh_and_checkpointing_repeats_it(target):
    @compiled
    def attend(q, k, v):
        block = functools.partial(attnkit.attention, dropout_p=0.5)
        return checkpoint.checkpoint(block, q, k, v, use_reentrant=False)

    q, k, _ = target.qkv(target.dim, batch=1, heads=1)
    identity = torch.eye(target.dim).to(q)[None, :, None].requires_grad_()
    weights, d_out = attend(q, k, identity), random_d_out(q, q)
    weights.backward(d_out)
    kept = weights.detach().transpose(1, 2) != 0
    expected = Expected(q, k, identity, d_out, dropout_p=0.5, kept=kept)
    expected.check({"out": weights.detach(), "d_v": identity.grad})
    assert not torch.equal(attend(q, k, identity), weights)


@on(EACH_DEVICE)
@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
@pytest.mark.parametrize("in_region", [False, True])
def test_dropout_repeats_when_the_compiler_may_keep_nothing(target, backend, in_region):
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if in_region and region is None:
        pytest.skip("this PyTorch has no budgets for regions")

    @compiled(backend=backend)
    def attend(q, k, v):
        with region(0.0) if in_region else contextlib.nullcontext():
            return attnkit.attention(q, k, v, dropout_p=0.5)

    q, k, _ = target.qkv(target.dim, batch=1, heads=1)
    identity = torch.eye(target.dim).to(q)[None, :, None].requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=1.0 if in_region else 0.0):
        weights, d_out = attend(q, k, identity), random_d_out(q, q)
        weights.backward(d_out)
        assert not torch.equal(attend(q, k, identity), weights)
    kept = weights.detach().transpose(1, 2) != 0
    Expected(q, k, identity, d_out, dropout_p=0.5, kept=kept).check({"d_v": identity.grad})


@on(EACH_DEVICE)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_equal_calls_drop_other_weights_when_the_compiler_may_keep_nothing(target, backend):
    @compiled(backend=backend)
    def attend_twice(q, k, v):
        return [attnkit.attention(q, k, v, dropout_p=0.5) for _ in range(2)]

    q, k, v = target.qkv(20)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert not torch.equal(*attend_twice(q, k, v.requires_grad_()))


@on(ONE_CPU)
def test_a_saved_call_of_the_operator_may_lack_its_last_setting(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(40))
    d_out, d_lse = random_d_out(q, v), target.randn(2, 40, 2)
    settings = True, None, None, 0.0, 0, False, False
    results = torch.ops.attnkit.attention(
        [q, k, v], [], [True] * 3 + [False] * 6, [], [], *settings
    )
    (d_q,) = torch.autograd.grad(results, q, (d_out, d_lse))
    Expected(q, k, v, d_out, d_lse, causal=True).check({"lse": results[1].detach(), "d_q": d_q})


@on(ONE_CPU)
def test_the_explicit_backward_passes(target):
    def gradients(q, k, v, d_out, latent):
        out, lse = attnkit.attention(q, k, v, return_lse=True)
        mla_out, mla_lse = attnkit.mla_attention(**latent, return_lse=True)
        return (
            *attnkit.attention_backward(d_out, q, k, v, out, lse),
            *attnkit.linear_attention_backward(d_out, q, k, v)[:3],
            *attnkit.mla_attention_backward(d_out, **latent, out=mla_out, lse=mla_lse),
        )

    q, k, v = target.qkv(30)
    d_out, latent = random_d_out(q, v), mla_cases.draw(target, 30, heads=2)
    found = iter(compiled(gradients)(q.requires_grad_(), k, v, d_out, latent))
    linear = linear_cases.Expected({"q": q, "k": k, "v": v}, (d_out, None))
    mla = mla_cases.ExpectedMla(latent, d_out)
    for expected, names in ((Expected(q, k, v, d_out), "qkv"), (linear, "qkv"), (mla, latent)):
        expected.check({f"d_{name}": next(found) for name in names})


@on(ONE_CPU)
def test_bad_arguments_raise_as_in_eager_mode(target, monkeypatch):
    wrap_functions(monkeypatch, compiled)
    q, k, v = target.qkv(5)
    with pytest.raises(ValueError, match=r"v: .*5.*6"):
        attnkit.attention(q, k, target.qkv(6)[2])
    check_attention(q, k, v)


@on(ONE_CPU)
def test_selective_checkpointing_can_keep_the_results(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(30))
    d_out, kept = random_d_out(q, v), [torch.ops.attnkit.attention.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
    with Recorder() as recorder:
        out = checkpoint.checkpoint(
            attnkit.attention, q, k, v, use_reentrant=False, context_fn=contexts
        )
        out.backward(d_out)
    assert [call[0] for call in recorder.calls].count(*kept) == 1
    Expected(q, k, v, d_out).check({"d_q": q.grad, "d_k": k.grad, "d_v": v.grad})


@on(ONE_CPU)
def test_export_with_a_dynamic_length(target):
    class Local(torch.nn.Module):
        def forward(self, q, k, v):
            return attnkit.attention(q, k, v, mask=masks.window(q.shape[1] // 8))

    length = {1: torch.export.Dim("length")}
    program = torch.export.export(Local(), target.qkv(20), dynamic_shapes=[length] * 3)
    q, k, v = target.qkv(33)
    expected = Expected(q, k, v, q, sees=lambda at: (at.j <= at.i) & (at.i - at.j <= 4))
    expected.check({"out": program.module()(q, k, v)})
