"""FlashAttention-2's training functions. Their decoding step has a file of its own."""

import pytest
import torch

import attnkit
import targets
from attnkit.compat import flash_attn
from checking import Expected, ExpectedForward, random_d_out
from compiling import compiled, fresh_compiler  # noqa: F401
from dropout_masks import kept_on_the_cpu
from processes import run_python
from signatures import signature_text

FP64 = [targets.Target("cpu", "fp64", 12)]
TARGETS = FP64 + targets.ONE_GPU

SHARED = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_kvpacked_func": f"q, kv, {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv, {SHARED}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {SHARED}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {SHARED}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {SHARED}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}
TRAINING = [name for name in SIGNATURES if name.endswith("func")]


def test_signatures():
    for module in (flash_attn, flash_attn.flash_attn_interface):
        assert {x: signature_text(getattr(module, x)) for x in module.__all__} == SIGNATURES


def test_importing_attnkit_does_not_import_pytorch():
    script = "import sys, attnkit; attnkit.scaled_dot_product_attention; print(*sys.modules)"
    assert "torch" not in run_python(script)


def test_the_module_is_an_attribute_before_it_is_imported(monkeypatch):
    monkeypatch.delattr(attnkit.compat, "flash_attn")
    assert attnkit.compat.flash_attn is flash_attn
    assert not hasattr(attnkit.compat, "missing")


def within(left, right):
    return lambda at: (at.j >= at.p - left) & (at.j <= at.p + right)


class Call:
    """One of the six functions, on two sequences."""

    def __init__(self, target, name):
        self.name, self.offsets, self.sizes = name, {}, ()
        same = "qkvpacked" in name
        heads = {"heads": 4, "kv_heads": 4 if same else 2}
        if "varlen" in name:
            of_q, of_k = target.offsets([30, 9]), target.offsets([30, 9] if same else [21, 40])
            self.offsets = {"cu_seqlens_q": of_q, "cu_seqlens_k": of_k}
            self.sizes = (of_q, 30) if same else (of_q, of_k, 30, 40)
            self.arrays = target.packed_qkv(39, 39 if same else 61, **heads)
        else:
            self.arrays = target.qkv(30, 30 if same else 41, **heads)

    def __call__(self, *arguments, **options):
        q, k, v = (x.requires_grad_() for x in self.arrays)
        arrays = q, k, v
        if "packed" in self.name:
            same = "qkvpacked" in self.name
            arrays = (torch.stack([q, k, v], -3),) if same else (q, torch.stack([k, v], -3))
        return getattr(flash_attn, self.name)(*arrays, *self.sizes, *arguments, **options)

    def check(self, out, lse=None, **reference):
        d_out = random_d_out(self.arrays[0], self.arrays[2])
        gradients = torch.autograd.grad(out, self.arrays, d_out)
        results = dict(zip(("out", "d_q", "d_k", "d_v"), (out.detach(), *gradients), strict=True))
        if lse is not None:
            results["lse"] = lse.detach().mT
        Expected(*self.arrays, d_out, **self.offsets, **reference).check(results)


@targets.on(TARGETS)
@pytest.mark.parametrize("name", TRAINING)
def test_defaults(target, name):
    call = Call(target, name)
    call.check(call())


@targets.on([targets.Target("cpu", "bf16", 64), *TARGETS])
@pytest.mark.parametrize("name", TRAINING)
def test_every_option_by_position(target, name):
    call, slopes = Call(target, name), torch.rand(2, 4, device=target.device)
    out, lse, probabilities = call(0.0, 0.2, True, (11, 5), 3.0, slopes, True, True)
    assert lse.is_contiguous()
    assert lse.dtype == target.lse_dtype
    assert (probabilities.shape, probabilities.dtype) == ((0,), target.dtype)
    call.check(out, lse, scale=0.2, sees=within(11, 0), softcap=3.0, alibi_slopes=slopes)


@targets.on(TARGETS)
@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_varlen_func"])
@pytest.mark.parametrize(
    ("causal", "window_size", "bounds"),
    [
        (True, (-1, -1), (99, 0)),
        (True, (-1, 4), (99, 0)),
        (True, (3, -1), (3, 0)),
        (False, (3, -1), (3, 99)),
        (False, (-1, 4), (99, 4)),
        (False, (-1, 0), (99, 0)),
        (False, (0, 0), (0, 0)),
        (False, [2, 5], (2, 5)),
        (False, (-7, -2), (99, 99)),
        (False, (2**31 - 1, 2**31 - 1), (99, 99)),
    ],
    ids=str,
)
def test_windows(target, name, causal, window_size, bounds):
    call = Call(target, name)
    out, lse, _ = call(causal=causal, window_size=window_size, return_attn_probs=True)
    expected = ExpectedForward(*call.arrays, **call.offsets, sees=within(*bounds))
    expected.check({"out": out, "lse": lse.mT})


@targets.on(FP64)
def test_a_negative_softcap_is_none(target):
    call = Call(target, "flash_attn_func")
    call.check(call(softcap=-1.0))


@targets.on(FP64)
@pytest.mark.parametrize("name", TRAINING)
def test_dropout(target, name):
    call = Call(target, name)
    q, k, _ = call.arrays
    with torch.random.fork_rng(devices=[]):
        out = call(0.3)
    if call.offsets:
        q, k = torch.empty(2, 30, 4, 1), torch.empty(2, 40, 4, 1)
    call.check(out, dropout_p=0.3, kept=kept_on_the_cpu(q, k, dropout_p=0.3))
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        call(0.3, return_attn_probs=True)


@targets.on(FP64)
@pytest.mark.parametrize("name", TRAINING)
def test_deterministic_is_passed_on(target, name, monkeypatch):
    # The CPU's gradients have the same bits either way.
    for module in (flash_attn._batched, flash_attn._varlen):
        monkeypatch.setattr(module, "attention", lambda *_, **options: options["deterministic"])
    assert [Call(target, name)(deterministic=wanted) for wanted in (True, False)] == [True, False]


def test_a_packed_gradient_is_assembled_once():
    qkv = torch.randn(2, 9, 3, 2, 8, requires_grad=True)
    out = flash_attn.flash_attn_qkvpacked_func(qkv)
    sources = {node for node, _ in out.grad_fn.next_functions if node is not None}
    assert [node.name() for node in sources] == ["UnbindBackward0"]


def paged_call(target):
    """The arguments, the options and the judge."""
    q_lens, k_lens, table = [7, 0, 12], [19, 5, 12], [[4, 0, 2], [1, -1, -1], [5, 3, -1]]
    q, k, v = target.packed_qkv(19, 36, heads=4, kv_heads=2)
    pools = target.randn(2, 6, 8, 2, target.dim).fill_(torch.nan)
    slots = [
        row[at // 8] * 8 + at % 8 for row, n in zip(table, k_lens, strict=True) for at in range(n)
    ]
    pools.flatten(1, 2)[:, slots] = torch.stack([k, v])
    offsets = {"cu_seqlens_q": target.offsets(q_lens), "cu_seqlens_k": target.offsets(k_lens)}
    arguments = q, *pools, *offsets.values(), 12, 19
    options = {"window_size": (9, 2), "softcap": 4.0, "block_table": target.indices(table)}
    return arguments, options, ExpectedForward(q, k, v, **offsets, sees=within(9, 2), softcap=4.0)


@targets.on(TARGETS)
def test_varlen_reads_pages(target):
    arguments, options, expected = paged_call(target)
    out, lse, _ = flash_attn.flash_attn_varlen_func(*arguments, **options, return_attn_probs=True)
    expected.check({"out": out, "lse": lse.mT})
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_varlen_func(*arguments, 0.1, **options)


@targets.on(TARGETS)
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize(("trained", "with_lse"), [([0], False), ([0, 1, 2], True)])
def test_only_a_backward_on_pages_refuses_gradients(target, backend, trained, with_lse):
    (*arguments,), options, expected = paged_call(target)
    for at in trained:
        arguments[at] = arguments[at].clone().requires_grad_()
    attend = flash_attn.flash_attn_varlen_func
    attend = compiled(attend, backend=backend) if backend else attend
    results = attend(*arguments, **options, return_attn_probs=with_lse)
    results = {"out": results[0], "lse": results[1].mT} if with_lse else {"out": results}
    expected.check({name: x.detach() for name, x in results.items()})
    arguments[1].detach().zero_()
    results["out"].mul_(2)
    with pytest.raises(NotImplementedError, match="has no backward on pages"):
        results["lse" if with_lse else "out"].sum().backward()
    assert arguments[0].grad is None


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (TypeError, {"window_size": 4}),
        (TypeError, {"window_size": (1, 2, 3)}),
        (TypeError, {"window_size": (None, 0)}),
        (ValueError, {"softcap": torch.nan}),
        (ValueError, {"dropout_p": 1.0}),
        (ValueError, {"q": torch.zeros(1, 9, 2, 8)}),
        (TypeError, {"cu_seqlens_q": None}),
        (TypeError, {"cu_seqlens_k": torch.tensor([0.0, 4.0, 9.0])}),
        (ValueError, {"cu_seqlens_k": [0, 9]}),
        (ValueError, {"max_seqlen_q": 4}),
        (ValueError, {"max_seqlen_k": torch.tensor(4)}),
        (TypeError, {"max_seqlen_k": None}),
    ],
)
def test_bad_calls(error, changes):
    good = dict(zip("qkv", torch.randn(3, 9, 2, 8), strict=True))
    good |= dict(zip(OFFSETS.split(", "), ([0, 4, 9], [0, 4, 9], 5, 5), strict=True))
    with pytest.raises(error, match=f"^{next(iter(changes))}: expected"):
        flash_attn.flash_attn_varlen_func(**good | changes)


def test_bad_packing():
    with pytest.raises(ValueError, match=r"qkv: expected shape \[batch, seq, 3, heads, dim\]"):
        flash_attn.flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 2, 8))
    with pytest.raises(ValueError, match=r"kv: expected shape \[batch, seq, 2, heads, dim\]"):
        flash_attn.flash_attn_kvpacked_func(torch.zeros(1, 4, 2, 8), torch.zeros(4, 2, 2, 8))
