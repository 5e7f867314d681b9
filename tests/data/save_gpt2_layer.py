"""Writes gpt2_layer.npz: the q, k and v of a few heads of GPT-2 reading real text."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "openai-community/gpt2"
# Head 11 of this layer has the widest range of scores in the model.
LAYER = 4
HEADS = [0, 1, 7, 11]
TOKENS = 333  # a multiple of no tile size


def main() -> None:
    folder = Path(__file__).parent
    text = (folder.parents[1] / "examples" / "alice.txt").read_text()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    model: Any = AutoModel.from_pretrained(MODEL).eval()
    projections: list[torch.Tensor] = []
    model.h[LAYER].attn.c_attn.register_forward_hook(lambda _, __, out: projections.append(out))
    with torch.no_grad():
        model(tokens)
    qkv = projections[0].view(1, TOKENS, 3, model.config.n_head, -1)[:, :, :, HEADS]
    q, k, v = (x.half().numpy() for x in qkv.unbind(2))
    np.savez_compressed(folder / "gpt2_layer.npz", q=q, k=k, v=v)


if __name__ == "__main__":
    main()
