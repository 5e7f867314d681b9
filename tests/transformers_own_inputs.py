"""Inputs for the model types that take none of the usual ones."""

import torch

from transformers_inputs import BATCH, LENGTH, tokens, with_holes


def _text():
    return {"input_ids": tokens(LENGTH), "attention_mask": with_holes(LENGTH)}


def _spectrogram(bins, mask_name="attention_mask"):
    real = torch.arange(64) < torch.tensor([[64], [48], [32]])
    return {"input_features": torch.randn(BATCH, 64, bins), mask_name: real}


def _instructed(config):
    inputs = _text() | {"pixel_values": torch.randn(BATCH, 3, 32, 32)}
    inputs["input_ids"][:, 4 : 4 + config.num_query_tokens] = config.image_token_id
    return inputs | {f"qformer_{name}": x for name, x in _text().items()}


def _kosmos(config):
    places = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    places[:, 4 : 4 + config.latent_query_num] = 1
    pictures = torch.randn(BATCH, 3, 32, 32)
    return _text() | {"pixel_values": pictures, "image_embeds_position_mask": places}


def _forecast(config):
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": torch.randn(BATCH, past),
        "past_observed_mask": torch.ones(BATCH, past),
        "past_time_features": torch.randn(BATCH, past, 1),
        "future_values": torch.randn(BATCH, future),
        "future_time_features": torch.randn(BATCH, future, 1),
    }


def _decisions(config):
    return {
        "states": torch.randn(BATCH, LENGTH, config.state_dim),
        "actions": torch.randn(BATCH, LENGTH, config.act_dim),
        "returns_to_go": torch.randn(BATCH, LENGTH, 1),
        "timesteps": tokens(LENGTH),
        # Every token must see a key, as one output has three rows for each and is compared whole.
        "attention_mask": with_holes(LENGTH).index_fill(1, torch.tensor(0), 1),
    }


# What the inputs hold, and a function that makes them from the configuration.
OWN_INPUTS = {
    "audio-spectrogram-transformer": (
        "audio",
        lambda _: {"input_values": torch.randn(BATCH, 32, 16)},
    ),
    "decision_transformer": ("series", _decisions),
    "dia": ("text", lambda _: _text() | {"decoder_input_ids": tokens(63).view(BATCH, 7, 9)}),
    "gemma4_audio": ("audio", lambda _: _spectrogram(128)),
    "granite_speech5_ctc": ("audio", lambda _: _spectrogram(320)),
    "granite_speech5_encoder": ("audio", lambda _: _spectrogram(320)),
    "informer": ("series", _forecast),
    "instructblip": ("text and images", _instructed),
    "kosmos-2": ("text and images", _kosmos),
    "time_series_transformer": ("series", _forecast),
}
