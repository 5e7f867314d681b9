"""What attnkit tells vLLM that it supports. vLLM refuses whatever is not claimed here."""

from typing import Any, ClassVar

import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from attnkit.vllm import NAME
from attnkit.vllm._impl import FP8_CACHES, PLAIN_CACHES, AttnkitImpl
from attnkit.vllm._metadata import AttnkitMetadataBuilder

__all__ = ["AttnkitBackend"]

_LARGEST_DIM = 576


class AttnkitBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = [*PLAIN_CACHES, *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[AttnkitImpl]:
        return AttnkitImpl

    @staticmethod
    def get_builder_cls() -> type[AttnkitMetadataBuilder]:
        return AttnkitMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """Any size is right, but vLLM would then give hybrid models pages of odd, slow sizes."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 0 < head_size <= _LARGEST_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (
            AttentionType.DECODER,
            AttentionType.ENCODER,
            AttentionType.ENCODER_ONLY,
            AttentionType.ENCODER_DECODER,
        )

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in FP8_CACHES:
            return None if dtype.itemsize == 2 else "an fp8 cache needs a 16-bit model"
        if kv_cache_dtype not in (None, "auto", str(dtype).removeprefix("torch.")):
            return "a cache that is not fp8 must have the model's dtype"
        return None
