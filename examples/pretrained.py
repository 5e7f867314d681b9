"""Chooses a device and loads a Hugging Face model on it, for the examples.

Their text, alice.txt, is the opening of Alice's Adventures in Wonderland by Lewis Carroll (1865),
which is in the public domain.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit

DEFAULT_MODEL = "openai-community/gpt2"
TEXT = Path(__file__).with_name("alice.txt")


def choose_device() -> torch.device:
    if torch.cuda.is_available():
        probe = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
        try:
            attnkit.attention(probe, probe, probe)
        except NotImplementedError as error:
            print(f"Not using the GPU: {error}")
        else:
            return probe.device
    return torch.device("cpu")


def load(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(device).eval(), AutoTokenizer.from_pretrained(name)


def use_attention(model: Any, implementation: str) -> None:
    model.set_attn_implementation(implementation)
    # transformers only warns about this, and the stock model would be compared with itself.
    if model.config._attn_implementation != implementation:
        raise NotImplementedError(f"{type(model).__name__} cannot switch to {implementation}")


def model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    return parser


def load_chosen(args: argparse.Namespace, gpu_dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and tokenizer that `model_parser`'s arguments name, in fp32 on a CPU."""
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda: PyTorch sees no GPU")
    device = choose_device() if args.device == "auto" else torch.device(args.device)
    on_gpu = device.type == "cuda"
    try:
        model, tokenizer = load(args.model, device, gpu_dtype if on_gpu else torch.float32)
    except OSError as error:
        sys.exit(f"Cannot load {args.model}: {error}")
    hardware = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    print(f"{args.model} in {model.dtype} on {hardware}")
    return model, tokenizer
