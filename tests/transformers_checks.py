"""The uses of a model that the sweep compares with eager. Each gives tensors by name."""

import copy
import inspect
from unittest import mock

import torch
import transformers
from transformers import masking_utils

from transformers_inputs import BATCH, tokens

DOCUMENTS = [6, 1, 9, 4]


def _outputs(model, inputs):
    """Every output, at the real tokens only: padding that sees no key has no right value."""
    results = model(**inputs)
    masks = [inputs.get(name) for name in ("decoder_attention_mask", "attention_mask")]
    outputs = {}
    for name, x in results.items():
        if name.endswith("attentions"):  # The weights, which only eager makes.
            continue
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
            real = next((m for m in masks if m is not None and m.shape == x.shape[:2]), None)
            x = x if real is None else x[real.bool()]
            outputs[name] = x.masked_fill(x < -1e30, 0)  # Tokens that are ruled out.
    return outputs


@torch.no_grad()
def padded(model, inputs):
    return _outputs(model, inputs)


@torch.no_grad()
def unpadded(model, inputs):
    absent = "attention_mask", "decoder_attention_mask", "pixel_mask"
    return _outputs(model, {name: x for name, x in inputs.items() if name not in absent})


@torch.no_grad()
def rows_as_offsets(model, inputs):
    """The text's offsets change nothing here, also in the parts that read images or sound."""
    if "input_ids" not in inputs or "decoder_input_ids" in inputs:
        raise ValueError("it does not read one text")
    length = inputs["input_ids"].shape[1]
    length += model.config.model_type == "videoprism"  # It appends a token.
    offsets = torch.arange(BATCH + 1, dtype=torch.int32, device=model.device) * length
    inputs = inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return _outputs(model, inputs | {"max_length_q": length, "max_length_k": length})


def gradients(model, inputs):
    outputs = [x for x in _outputs(model, inputs).values() if x.requires_grad]
    loss = sum((x * torch.randn(x.shape).to(x.device)).sum() for x in outputs)
    parameters = [p for p in model.parameters() if p.requires_grad]
    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return {"gradients": torch.cat([part.flatten() for part in parts])}


def _documents(model, inputs):
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError("it takes no positions")
    if "input_ids" not in inputs or "decoder_input_ids" in inputs:
        raise ValueError("it does not read one text")
    return [{"input_ids": tokens(length, 1)[0]} for length in DOCUMENTS]


@torch.no_grad()
def _in_one_row(model, documents, offsets=False, **options):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=offsets, return_seq_idx=offsets
    )
    batch = {name: x for name, x in collate(documents).items() if name != "labels"}
    batch = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in batch.items()}
    first = model(**batch, **options)[0]
    if first.shape[:2] != batch["input_ids"].shape:
        raise ValueError("it gives no result for each token")
    return first


def packed(model, inputs):
    return {"first": _in_one_row(model, _documents(model, inputs), use_cache=False)}


def collated(model, inputs):
    """Nothing else is set, so most models make a cache, and eager then ignores the packing."""
    return {"first": _in_one_row(model, _documents(model, inputs))}


def offsets(model, inputs):
    return {"first": _in_one_row(model, _documents(model, inputs), offsets=True)}


def _cut_to_documents(mask, keys, device):
    """An additive mask. Keys after the documents' own are left as they are."""
    ids = torch.arange(len(DOCUMENTS)).repeat_interleave(torch.tensor(DOCUMENTS))
    others = torch.nn.functional.pad(ids[:, None] != ids, (0, keys - len(ids))).to(device)
    return torch.where(others, -torch.inf, 0.0 if mask is None else mask)


def _with_cut_masks(check):
    """The check with eager's masks cut to the documents, which other layers may still mix."""

    def cut(**arguments):
        whole = masking_utils.eager_mask(**arguments | {"allow_is_bidirectional_skip": False})
        return _cut_to_documents(whole, whole.shape[3], whole.device)

    return mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, eager=cut)(check)


def eager_with_masks(change):
    """While it is active, eager attention gets `change(mask, keys)` in place of its mask."""
    look_up = transformers.AttentionInterface.get_interface

    def get_interface(interface, name, eager):
        def changed(module, q, k, v, attention_mask, **options):
            return eager(module, q, k, v, change(attention_mask, k), **options)

        return changed if name == "eager" else look_up(interface, name, eager)

    return mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)


def _with_cut_layers(check):
    """The same for models that make their masks from an indexer's choice."""
    return eager_with_masks(lambda mask, k: _cut_to_documents(mask, k.shape[2], k.device))(check)


def one_by_one(model, inputs):
    return {"first": torch.cat([_in_one_row(model, [x]) for x in _documents(model, inputs)], 1)}


def _prompt(inputs):
    """Generation continues from the last token, so it is made real."""
    inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    if "input_ids" in inputs and "attention_mask" in inputs:
        inputs["attention_mask"] = inputs["attention_mask"].clone()
        inputs["attention_mask"][:, -1] = 1
    return inputs


@torch.no_grad()
def _generate(model, inputs, **options):
    config = model.generation_config
    config.eos_token_id = config.forced_eos_token_id = None
    config.pad_token_id = config.pad_token_id or 0
    if model.config.is_encoder_decoder and config.decoder_start_token_id is None:
        config.decoder_start_token_id = 1
    options |= {"max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    out = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    logits = torch.stack(out.logits)
    return {"logits": logits.masked_fill(logits < -1e30, 0), "tokens": out.sequences}


def greedy(model, inputs):
    return _generate(model, _prompt(inputs))


def beam(model, inputs):
    return _generate(model, _prompt(inputs), num_beams=2)


def static(model, inputs):
    return _generate(model, _prompt(inputs), cache_implementation="static")


@torch.no_grad()
def assisted(model, inputs):
    """The assistant is a disturbed copy, so that some drafts are kept and some thrown away."""
    assistant = copy.deepcopy(model)
    for p in assistant.parameters():
        p.mul_(1 + 0.1 * torch.randn(p.shape).to(p.device))
    assistant.generation_config.assistant_confidence_threshold = 0
    second_row = {name: x.chunk(BATCH)[1] for name, x in _prompt(inputs).items()}
    return _generate(model, second_row, assistant_model=assistant)


CHECKS = [
    padded,
    unpadded,
    gradients,
    packed,
    collated,
    offsets,
    rows_as_offsets,
    greedy,
    beam,
    static,
    assisted,
]
# Where eager lets documents see each other, it is also right to keep them apart.
ALSO_RIGHT = {
    check: [one_by_one, _with_cut_masks(check), _with_cut_layers(check)]
    for check in (packed, collated, offsets)
}
