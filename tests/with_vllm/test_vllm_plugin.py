"""How vLLM finds attnkit's backend, and which configurations it lets the backend have."""

import pickle

import pytest
import torch
from vllm.config import AttentionConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

import attnkit.vllm
from attnkit.vllm.backend import AttnkitBackend
from processes import run_python

load_general_plugins()


def objections(capability=(9, 0), **changes):
    """Asks as vLLM's CUDA platform does."""
    usual = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)
    return AttnkitBackend.validate_configuration(
        device_capability=DeviceCapability(*capability), **usual._replace(**changes)._asdict()
    )


def test_the_command_line_selects_it(monkeypatch):
    monkeypatch.setattr(current_platform, "device_type", current_platform.device_type or "cpu")
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    chosen = parser.parse_args(["--attention-backend", "ATTNKIT"]).attention_backend
    assert AttentionConfig(backend=chosen).backend.get_class() is AttnkitBackend


def test_the_cpu_platforms_backend_is_replaced_on_request(monkeypatch):
    monkeypatch.setenv("ATTNKIT_VLLM_CPU", "1")
    attnkit.vllm.register()
    replaced = AttentionBackendEnum.CPU_ATTN.get_class()
    AttentionBackendEnum.CPU_ATTN.clear_override()
    assert replaced is AttnkitBackend


def test_registering_twice_is_harmless():
    member = AttentionBackendEnum["ATTNKIT"]
    attnkit.vllm.register()
    assert AttentionBackendEnum[AttnkitBackend.get_name()] is member


def test_the_plugin_adds_a_name_and_nothing_else(monkeypatch):
    monkeypatch.delenv("ATTNKIT_VLLM_CPU", raising=False)
    code = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
overridden = [member.name for member in AttentionBackendEnum if member.is_overridden()]
print(overridden == ["ATTNKIT"], "attnkit.vllm.backend" in sys.modules)
"""
    assert run_python(code)[-2:] == ["True", "False"]


def test_a_spawned_engine_can_read_its_configuration_before_it_loads_plugins():
    sent = pickle.dumps(AttentionConfig(backend="attnkit"))
    code = f"import pickle; print(pickle.loads({sent!r}).backend.get_path())"
    assert run_python(code)[-1] == attnkit.vllm.BACKEND


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"capability": (8, 0), "dtype": torch.float32, "head_size": 576, "block_size": 528},
        {"has_sink": True, "has_sliding_window": True, "use_non_causal": True},
        {"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True},
        {"kv_cache_dtype": "fp8_e4m3", "dtype": torch.float16},
        {"kv_cache_dtype": "bfloat16", "use_kv_connector": True},
        {"use_adaptive_verification": True},
        *({"attn_type": kind} for kind in ("encoder", "encoder_only", "encoder_decoder")),
    ],
    ids=str,
)
def test_accepted(changes):
    assert objections(**changes) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"capability": (7, 5)},
        {"head_size": 640},
        {"block_size": 24},
        *({"kv_cache_dtype": kind} for kind in ("fp8_e5m2", "fp8_per_token_head", "nvfp4")),
        {"kv_cache_dtype": "float16"},
        {"kv_cache_dtype": "fp8", "dtype": torch.float32},
        *({f"use_{name}": True} for name in ("mla", "sparse", "hisparse", "mm_prefix", "rswa")),
        *({f"use_{name}": True} for name in ("dcp", "pcp", "batch_invariant")),
    ],
    ids=str,
)
def test_refused(changes):
    assert objections(**changes)
