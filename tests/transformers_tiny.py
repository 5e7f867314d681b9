"""Any of transformers' model types, shrunk from its default configuration, with random weights."""

import copy
import math

import torch
import transformers
from transformers.models.auto import modeling_auto

from transformers_tiny_settings import SETTINGS, SIZES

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
_MOST_PARAMETERS = 30_000_000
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


def _shrunk(config, specials):
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(inner := config.__dict__.get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(inner, specials) | {"model_type": inner.model_type}
        elif type(value) is int and value > 0 and name in SIZES:
            settings[name] = SIZES[name]
        elif name.endswith(("_token_id", "_token_index", "_token_ids")):
            settings[name] = _moved(value, specials)
        elif "drop" in name and isinstance(value, float):
            settings[name] = 0.0
        elif name not in ("transformers_version", "model_type") and not name.startswith("_"):
            settings[name] = value

    for name in _DEPTHS:
        if type(depth := settings.get(name)) is int and depth > 2:
            lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth}
            lists = {k: v for k, v in lists.items() if depth > 5 or "layer" in k}
            kept = _layers_to_keep(list(lists.values()), depth)
            settings |= {k: [v[at] for at in kept] for k, v in lists.items()} | {name: len(kept)}
    settings.pop("per_layer_config", None)  # It is made again, for the layers that are left.
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
        settings |= {name: 8 for name in ["head_dim"] if name in settings}
    elif getattr(config, "num_key_value_heads", 0) == getattr(config, "num_attention_heads", 1):
        settings |= {name: 4 for name in ["num_key_value_heads"] if name in settings}
    _fit_rotary_sections(settings)
    return settings | copy.deepcopy(SETTINGS.get(config.model_type, {}))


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


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind(), {}) | changes)


def build(model_type, implementation, **changes):
    config = tiny_config(model_type, **changes)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return model_class(model_type)._from_config(config, dtype=torch.float32, **options).eval()


@torch.no_grad()
def tiny_eager_model(model_type, **changes):
    with torch.device("meta"):
        count = sum(p.numel() for p in build(model_type, "eager", **changes).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    model = build(model_type, "eager", **changes)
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


def with_attnkit(eager, model_type, **changes):
    """It is built afresh, as `set_attn_implementation` passes some models by."""
    model = build(model_type, "attnkit", **changes).to(eager.device)
    model.load_state_dict(eager.state_dict())
    for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
        ours.data = theirs.clone()
    return model
