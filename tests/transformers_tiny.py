"""Any of transformers' model types, shrunk from its default configuration, with random weights."""

import copy
import math

import torch
import transformers
from transformers.models.auto import modeling_auto

from transformers_tiny_settings import SETTINGS, SIZES, UNSET

# The first that has the type is taken, so that a type which can generate does.
_HEADS = [
    "FOR_IMAGE_TEXT_TO_TEXT",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "FOR_SPEECH_SEQ_2_SEQ",
    "FOR_MASKED_LM",
    "FOR_CAUSAL_LM",
    "",
]
_DEPTHS = ["num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"]
_DEPTHS += ["encoder_layers", "decoder_layers", "num_decoder_layers", "num_encoder_layers"]
# A configuration works these out again from the layers that are left.
_DERIVED = ["per_layer_config", "stage_names", "out_features", "out_indices"]
_MOST_PARAMETERS = 50_000_000
# The settings to shrink. Where one choice makes an invalid model, the next is tried.
SHRINKINGS = [{"widths", "depths"}, {"depths"}, {"widths"}]
VOCABULARY = SIZES["vocab_size"]
FIRST_SPECIAL = 100  # Tokens that mean something to a model are moved here and above.


def _mappings():
    for head in _HEADS:
        yield getattr(modeling_auto, f"MODEL_{head}_MAPPING_NAMES".replace("__", "_"))


def model_types():
    return sorted({name for mapping in _mappings() for name in mapping})


def model_class(model_type):
    name = next(mapping[model_type] for mapping in _mappings() if model_type in mapping)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def _layers_to_keep(lists, depth):
    """The first and the last layer, and one of each other kind."""
    kinds = [repr([x[at] for x in lists if not isinstance(x[at], float)]) for at in range(depth)]
    firsts = sorted({kinds.index(kind) for kind in kinds})[:4]
    return sorted({*firsts, depth - 1})


def _shrunk(config, shrink, specials):
    settings = {}
    for name, value in config.to_dict().items():
        is_sized = name in SIZES and ("widths" in shrink or "vocab" in name)
        if isinstance(inner := config.__dict__.get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(inner, shrink, specials) | {"model_type": inner.model_type}
        elif is_sized and ((type(value) is int and value > 0) or (value is None and name in UNSET)):
            settings[name] = SIZES[name]
        elif name.endswith(("_token_id", "_token_index", "_token_ids")):
            settings[name] = _moved(value, specials)
        elif "dropout" in name and "att" in name and value == 0:
            settings[name] = 0.1  # It must not act in evaluation.
        elif name not in ("transformers_version", "model_type") and not name.startswith("_"):
            settings[name] = value

    if "depths" in shrink:
        _drop_layers(settings)
    if "widths" in shrink:
        _fit_heads(settings, config)
        _fit_rotary_sections(settings)
    return _merged(settings, SETTINGS.get(config.model_type, {}))


def _merged(settings, changes):
    for name, value in copy.deepcopy(changes).items():
        are_parts = isinstance(value, dict) and isinstance(settings.get(name), dict)
        are_parts = are_parts and "model_type" not in value
        settings[name] = _merged(settings[name], value) if are_parts else value
    return settings


def _drop_layers(settings):
    for name in _DEPTHS:
        if type(depth := settings.get(name)) is int and depth > 2 and "depths" not in settings:
            for derived in _DERIVED:
                settings.pop(derived, None)
            lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth}
            lists = {k: v for k, v in lists.items() if depth > 5 or "layer" in k}
            kept = _layers_to_keep(list(lists.values()), depth)
            settings |= {k: [v[at] for at in kept] for k, v in lists.items()} | {name: len(kept)}
    if isinstance(settings.get("depths"), list):
        settings["depths"] = [min(depth, 2) for depth in settings["depths"]]


def _fit_heads(settings, config):
    own = vars(config)
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
        settings |= {name: 8 for name in ["head_dim"] if name in settings}
    elif own.get("num_key_value_heads", 0) == own.get("num_attention_heads", 1):
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]


def _moved(token, specials):
    if isinstance(token, list):
        return [_moved(each, specials) for each in token]
    if type(token) is not int or token < 4:
        return token
    return specials.setdefault(token, FIRST_SPECIAL + len(specials))


def _fit_rotary_sections(settings):
    rope = settings.get("rope_parameters")
    if isinstance(rope, dict) and len(rope.get("mrope_section") or []) == 3:
        pairs = int(SIZES["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]


def tiny_config(model_type, shrink, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_merged(_shrunk(kind(), shrink, {}), changes))


def _build(model_type, config, implementation):
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    kind, config = model_class(model_type), copy.deepcopy(config)
    return kind._from_config(config, dtype=torch.float32, **options).eval()


@torch.no_grad()
def tiny_eager_model(model_type, config):
    with torch.device("meta"):
        count = sum(p.numel() for p in _build(model_type, config, "eager").parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    model = _build(model_type, config, "eager")
    # As initialised, attention is near uniform, and gates at zero hide it altogether.
    for name, p in model.named_parameters():
        if not p.is_floating_point() or p.numel() == 0:
            continue
        if p.ndim > 1:
            fan_in = p.shape[-1] if "expert" in name else p[0].numel()
            p.normal_(std=1 / math.sqrt(fan_in))
        else:
            is_gate = p.abs().max() < 0.2 and "bias" not in name
            p.add_(torch.randn_like(p) * 0.1 + 0.4 * is_gate)
    return model


def with_attnkit(eager, model_type, config):
    """It is built afresh, as `set_attn_implementation` passes some models by."""
    model = _build(model_type, config, "attnkit").to(eager.device)
    model.load_state_dict(eager.state_dict())
    for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
        ours.data = theirs.clone()
    return model
