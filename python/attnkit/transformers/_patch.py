"""Finds the layers of a model that mix tokens, and switches them."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterator

import transformers
from packaging.version import Version
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from attnkit.transformers._latent import can_absorb
from attnkit.transformers._models import NAME
from attnkit.transformers._packing import announce_packing, carry_packing
from attnkit.transformers._recurrent import rule_of, switch_recurrent
from attnkit.transformers._sparse import is_sparse_latent, switch_sparse
from attnkit.transformers._subclass import has_foreign_forward

SOFTMAX, SPARSE = "softmax", "sparse_latent"
# Earlier ones may not hand a layer's keywords to its kernels, and packed sequences would mix.
OLDEST_WITH_HOOKS = "5.17"
# transformers does not mark the layers that mix tokens, so those without a hook go by their names.
# NeoMME's "exclusive" attention only projects the output of a softmax layer.
_MIXER = re.compile(
    r"((?<!ExclusiveSelf)Attention|Attn|Mixer|DeltaNet|"
    r"Mamba|MambaLayer|RecurrentBlock|LSTMLayer)\d*$"
)
_READS_ITS_WHOLE_ROW = re.compile(r"(Indexer|PLELayer)$")


def has_hooks() -> bool:
    return Version(transformers.__version__).release >= Version(OLDEST_WITH_HOOKS).release


def switch_layers(model: nn.Module, strict: bool) -> dict[str, str]:
    owners = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    if not owners:
        raise TypeError(f"model: expected a model of transformers, got {type(model).__name__}")
    found = list(_layers("", model))
    kinds = {name: kind for name, kind, obstacle in found if obstacle is None}
    left = {name: obstacle for name, _, obstacle in found if obstacle is not None}
    if left:
        _report(model, left, strict)
    elif not kinds:
        _complain(f"model: {type(model).__name__} has no layer that attnkit computes", strict)

    softmax = [name for name, kind in kinds.items() if kind in (SOFTMAX, SPARSE)]
    if softmax:
        _switch_softmax(model, softmax)
    for name in [name for name in softmax if kinds[name] == SPARSE]:
        switch_sparse(model.get_submodule(name))
        kinds[name] = SPARSE if can_absorb(model.get_submodule(name)) else "sparse"
    recurrent = [model.get_submodule(name) for name in kinds if name not in softmax]
    for layer in recurrent:
        switch_recurrent(layer)
    for owner in owners:
        if any(x in recurrent for x in _own_modules(owner)):
            across = [name for name, x in owner.named_modules() if name in left or _reads_row(x)]
            announce_packing(owner, across)
        elif recurrent and isinstance(owner, transformers.Mamba2ForCausalLM):
            carry_packing(owner)
    return kinds


def _reads_row(module: nn.Module) -> bool:
    return _READS_ITS_WHOLE_ROW.search(type(module).__name__) is not None


def _own_modules(model: nn.Module) -> Iterator[nn.Module]:
    for child in model.children():
        if not isinstance(child, PreTrainedModel):
            yield child
            yield from _own_modules(child)


def _layers(name: str, module: nn.Module) -> Iterator[tuple[str, str, str | None]]:
    """Each layer's name, its kind, and what keeps it from being switched."""
    rule = rule_of(type(module))
    if rule is not None:
        yield name, rule, _obstacle(module)
        return
    if is_sparse_latent(module):
        indexer = module.indexer
        yield (
            name,
            SPARSE,
            _obstacle(module) or (_obstacle(indexer) if isinstance(indexer, nn.Module) else None),
        )
        return
    inner = [
        layer
        for key, child in module.named_children()
        for layer in _layers(f"{name}.{key}" if name else key, child)
    ]
    if _calls_interface(type(module)):
        yield name, SOFTMAX, None
    elif not inner and (_MIXER.search(type(module).__name__) or hasattr(module, "A_log")):
        known = "calls nothing that attnkit can replace"
        yield name, "", known if has_hooks() else f"{known} in this version of transformers"
    yield from inner


def _obstacle(layer: nn.Module) -> str | None:
    if not has_hooks():
        return f"needs transformers {OLDEST_WITH_HOOKS} or later"
    return "has a forward from another library" if has_foreign_forward(layer) else None


def _calls_interface(kind: type[nn.Module]) -> bool:
    own = [x for x in kind.__mro__ if x not in (*PreTrainedModel.__mro__, object)]
    methods = [inspect.unwrap(x) for base in own for x in vars(base).values() if callable(x)]
    codes = [x.__code__ for x in methods if inspect.isfunction(x) and x.__name__ != "__init__"]
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _report(model: nn.Module, left: dict[str, str], strict: bool) -> None:
    groups: dict[str, list[str]] = {}
    for name, obstacle in left.items():
        groups.setdefault(f"{type(model.get_submodule(name)).__name__} {obstacle}", []).append(name)
    reasons = "; ".join(f"{reason} ({', '.join(names)})" for reason, names in groups.items())
    advice = ". strict=False switches the other layers" if strict else ""
    _complain(f"model: some layers cannot use attnkit: {reasons}{advice}", strict)


def _complain(message: str, strict: bool) -> None:
    if strict:
        raise NotImplementedError(message)
    warnings.warn(message, stacklevel=5)


def _switch_softmax(model: nn.Module, names: list[str]) -> None:
    """The choice is kept in the configuration, which other models may share, so that is copied."""
    held = [
        (module, key, value)
        for module in model.modules()
        for key, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]
    if all(config._attn_implementation == NAME for _, _, config in held):
        return
    copies = copy.deepcopy([config for _, _, config in held])
    for (module, key, _), config in zip(held, copies, strict=True):
        setattr(module, key, config)
    try:
        for owner in model.modules():
            if isinstance(owner, PreTrainedModel) and owner.config._attn_implementation != NAME:
                owner.set_attn_implementation(NAME)
        for name in names:
            own = getattr(model.get_submodule(name), "config", None)
            if getattr(own, "_attn_implementation", NAME) != NAME:
                raise NotImplementedError(
                    f"model: transformers does not switch {name} once it is built; "
                    f'load the model with attn_implementation="{NAME}"'
                )
    except Exception:
        for module, key, config in held:
            setattr(module, key, config)
        raise
