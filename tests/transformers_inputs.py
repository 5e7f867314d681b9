"""Inputs for a model of any type: the first of a few guesses that it takes under eager."""

import inspect
from functools import partial

import torch

from transformers_tiny import FIRST_SPECIAL

BATCH, LENGTH, ANSWER = 3, 13, 7


def tokens(length, batch=BATCH):
    return torch.randint(4, FIRST_SPECIAL - 1, (batch, length))


def with_holes(length):
    """A whole row, one padded on the left with a hole, and one with a hole, padded on the right."""
    real = torch.ones(BATCH, length, dtype=torch.long)
    real[1, :2] = real[1, length - 3] = real[2, 1] = real[2, -2:] = 0
    return real


def _setting(config, names, default=None):
    """Looks in the configuration and in those of its parts that read pictures or sound."""
    parts = "vision_config", "audio_config", "encoder_config", "encoder", "backbone_config"
    for owner in (*(getattr(config, part, None) for part in parts), config):
        for name in names.split():
            if (value := getattr(owner, name, None)) is not None:
                return value
    return default


def _pair(size):
    return tuple(size)[-2:] if isinstance(size, list | tuple) else (size, size)


def _text(config):
    text, end = tokens(LENGTH), getattr(config.get_text_config(), "eos_token_id", None)
    # Models like CLIP sum a text up at its end token or at its highest, which must be real.
    text[:, LENGTH - 4] = (
        end if isinstance(end, int) and end >= FIRST_SPECIAL else FIRST_SPECIAL - 1
    )
    return {"input_ids": text, "attention_mask": with_holes(LENGTH)}


def _pictures(config, *frames, size=None):
    height, width = _pair(size or _setting(config, "image_size", 64))
    if height * width > 256 * 256:
        raise ValueError("its pictures are too large")
    channels = _setting(config, "num_channels", 3)
    real = torch.ones(BATCH, height, width, dtype=torch.long)
    real[1, height // 2 :] = real[2, :, width // 2 :] = 0
    return {
        "pixel_values": torch.randn(BATCH, *frames, channels, height, width),
        "image_sizes": torch.tensor([[height, width]] * BATCH),
        "pixel_mask": real,
    }


def _unsized(config):
    return {"pixel_values": _pictures(config)["pixel_values"]}


def _tiles(config, count):
    return _pictures(config, count)


def _crossed_with_text(config):
    """For the models whose text attends to the pictures. The first tokens see none."""
    sees = (torch.arange(LENGTH) > 2).long().expand(BATCH, -1)[..., None]
    if config.model_type == "idefics":
        return _pictures(config, 1) | {"image_attention_mask": sees}
    return _pictures(config, 1, 4) | {
        "aspect_ratio_ids": torch.ones(BATCH, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]] * BATCH),
        "cross_attention_mask": sees[..., None].expand(-1, -1, -1, 4),
    }


def _video(config):
    frames = _pictures(config, _setting(config, "num_frames frames_per_clip", 2))["pixel_values"]
    return {"pixel_values": frames, "pixel_values_videos": frames}


def _patches(config, flat=True):
    """Each picture as a 4 x 4 grid of patches."""
    size = _pair(_setting(config, "patch_size"))[0]
    frames = _setting(config, "temporal_patch_size", 1)
    shape = (3 * frames * size * size,) if flat else (3, size, size)
    grid = torch.tensor([[1, 4, 4]] * BATCH)
    patches = torch.randn(BATCH * 16, *shape)
    inputs = dict.fromkeys(["pixel_values", "hidden_states"], patches)
    return inputs | dict.fromkeys(["image_grid_thw", "grid_thw"], grid)


def _padded_patches(config):
    size = _pair(_setting(config, "patch_size"))[0]
    shapes = torch.tensor([[4, 4], [2, 4], [2, 2]])
    real = torch.arange(16) < shapes.prod(1, keepdim=True)
    places = torch.stack([torch.arange(16) % shapes[:, 1:], torch.arange(16) // shapes[:, 1:]], 2)
    places = places.masked_fill(~real[..., None], -1)
    return {
        "pixel_values": torch.rand(BATCH, 16, 3 * size * size),
        "pixel_attention_mask": real.long(),
        "spatial_shapes": shapes,
        "image_position_ids": places,
        "pixel_position_ids": places,
    }


def _sound(config, name, layout, with_text=False):
    bins = _setting(config, "num_mel_bins input_feat_per_channel feature_projection_input_dim", 80)
    frames = {
        "wave": 4000,
        "channel": 8000,
        "bins first": 2 * _setting(config, "max_source_positions", 32),
        "bins last": _setting(config, "max_length", 64),
    }[layout]
    shape = {"channel": [1, frames], "bins first": [bins, frames], "bins last": [frames, bins]}
    real = (torch.arange(frames) < torch.tensor([[4], [3], [2]]) * frames // 4).long()
    if with_text and layout == "bins first":  # Each row must make as many features.
        real = real[1].expand(BATCH, -1)
    names = ["input_features_mask", "feature_attention_mask", "padding_mask"]
    names += [] if with_text else ["attention_mask"]
    return {name: torch.randn(BATCH, *shape.get(layout, [frames]))} | dict.fromkeys(names, real)


def _series(config):
    shape = BATCH, config.context_length, *([] if "timesfm" in config.model_type else [1])
    padding = (torch.arange(shape[1]) < torch.arange(BATCH)[:, None] * shape[1] // 4).long()
    padding = padding.roll(shape[1] // 4, 1)  # No mask says which outputs to leave out.
    inputs = {"past_values": torch.randn(shape), "past_values_padding": padding}
    return inputs | {"freq": torch.zeros(BATCH, 1, dtype=torch.long)}


def _boxes(config):
    corners = torch.randint(500, (BATCH, LENGTH, 2))
    return {"bbox": torch.cat([corners, corners + 9], 2)}


def _flattened_patches(config):
    patches = torch.rand(BATCH, LENGTH, 2 + _setting(config, "patch_embed_hidden_size"))
    return {"flattened_patches": patches, "attention_mask": with_holes(LENGTH)}


def _accepted(function, inputs):
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _text_around(model, medium, media):
    """A prompt with as many placeholders as the model makes features."""
    config = model.config
    encode = getattr(model.base_model, f"get_{medium}_features", None)
    encode = encode or getattr(model, f"get_{medium}_features")
    features = encode(**_accepted(encode, media), return_dict=True).pooler_output
    rows = [features] if isinstance(features, torch.Tensor) else features
    counts = [x[..., 0].numel() for x in rows]
    counts = counts if len(counts) == BATCH else [sum(counts) // BATCH] * BATCH
    length = LENGTH + max(counts)
    prompt = tokens(length)
    for row, count in zip(prompt, counts, strict=True):
        row[4 : 4 + count] = getattr(config, f"{medium}_token_id")
    kinds = (prompt == getattr(config, f"{medium}_token_id")).long()
    kinds = _accepted(model.forward, {"token_type_ids": kinds, "mm_token_type_ids": kinds})
    return (
        _accepted(model.forward, media)
        | kinds
        | {"input_ids": prompt, "attention_mask": with_holes(length)}
    )


def guesses(model):
    """Pairs of what the inputs hold and a function that makes them, the richest first."""
    config, names = model.config, inspect.signature(model.forward).parameters
    pictures = [_pictures, _patches, partial(_patches, flat=False), _padded_patches, _video]
    pictures += [partial(_tiles, count=1), partial(_tiles, count=2), partial(_pictures, size=64)]
    pictures += [_unsized]
    sound = next((name for name in ("input_features", "input_values") if name in names), None)
    layouts = ["bins first", "bins last"]
    layouts = ["wave", "channel", *layouts] if sound == "input_values" else layouts

    def alone(*makers):
        return _accepted(model.forward, {k: v for make in makers for k, v in make(config).items()})

    def around(medium, make):
        return _text_around(model, medium, make(config))

    if names.keys() & {"cross_attention_mask", "image_attention_mask"}:
        yield "text and images", partial(alone, _text, _crossed_with_text)
    if names.keys() & {"pixel_values", "pixel_values_videos", "grid_thw"}:
        if "input_ids" in names and hasattr(config, "image_token_id"):
            yield from (("text and images", partial(around, "image", x)) for x in pictures)
        elif "input_ids" in names:
            yield from (("text and images", partial(alone, _text, x)) for x in pictures)
        else:
            yield from (("images", partial(alone, x)) for x in pictures)
    if sound and "input_ids" in names and hasattr(config, "audio_token_id"):
        for layout in layouts:
            make = partial(_sound, name=sound, layout=layout, with_text=True)
            yield "text and audio", partial(around, "audio", make)
    elif sound:
        for layout in layouts:
            yield "audio", partial(alone, partial(_sound, name=sound, layout=layout))
    if "input_ids" in names:
        yield "text", partial(alone, _text, _boxes)
    if "flattened_patches" in names and "input_ids" not in names:
        yield "images", partial(alone, _flattened_patches)
    if "past_values" in names:
        yield "series", partial(alone, _series)


def answer(model):
    """The decoder's side of an encoder-decoder. Its first token is real."""
    real = with_holes(ANSWER)
    real[:, 0] = 1
    if hasattr(model.config, "canvas_length"):  # This mask covers the prompt too.
        real = torch.cat([with_holes(LENGTH), real], dim=1)
    inputs = {"decoder_input_ids": tokens(ANSWER), "decoder_attention_mask": real}
    inputs = _accepted(model.forward, inputs)
    return inputs if "decoder_input_ids" in inputs else {}
