"""The hardware and software that a run measured."""

import importlib.metadata
import os
import platform
import re
from datetime import datetime, timezone
from pathlib import Path

import torch

import attnkit


def describe_environment(device: torch.device) -> dict[str, str]:
    environment = {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "attnkit": attnkit.__version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
    }
    if device.type == "cuda":
        environment |= {
            "host": _cpu_name(),
            "CUDA": str(torch.version.cuda),
            "cuDNN": str(torch.backends.cudnn.version()),
            "Triton": _installed_version("triton"),
            "FlashAttention-3": _installed_version("flash_attn_3"),
            "flash-linear-attention": _installed_version("fla-core"),
            "FlashInfer": _installed_version("flashinfer-python"),
            "FlashQLA": _installed_version("flash-qla"),
            "FFPA": _installed_version("ffpa-attn"),
            "vLLM": _installed_version("vllm"),
            "cuDNN frontend": _installed_version("nvidia-cudnn-frontend"),
        }
    else:
        environment |= {
            "threads": str(torch.get_num_threads()),
            "load average at the start": f"{os.getloadavg()[0]:.1f}",
            "PyTorch's instruction set": torch.backends.cpu.get_cpu_capability(),
            "transformers": _installed_version("transformers"),
        }
    forced_paths = ("ATTNKIT_BACKEND", "ATTNKIT_CPU_ISA", "ATTNKIT_CHECK", "ATTNKIT_MLA_FORM")
    return environment | {name: os.environ[name] for name in forced_paths if name in os.environ}


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def _installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "no installed distribution"
