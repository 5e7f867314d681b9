"""What one of vLLM's attention layers calls."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnkit.vllm._metadata import AttnkitMetadata
from attnkit.vllm._tensors import Layer

PLAIN_CACHES = "auto", "float16", "bfloat16"
FP8_CACHES = "fp8", "fp8_e4m3"


class AttnkitImpl(AttentionImpl[AttnkitMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **extras: object,
    ) -> None:
        """vLLM itself hands a layer that shares keys the other's cache, and skips its write."""
        self._refuse_unsupported(kv_cache_dtype, extras)
        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._layer = Layer(
            dim=head_size,
            scale=float(scale),
            window=sliding_window,
            softcap=logits_soft_cap or None,
            alibi_slopes=None if alibi_slopes is None else tuple(map(float, alibi_slopes)),
            sinks=sinks,
            fp8=kv_cache_dtype in FP8_CACHES,
        )

        # vLLM reads these. Some models take a kernel of their own unless they find an option here.
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes, self.logits_soft_cap, self.sinks = alibi_slopes, logits_soft_cap, sinks
        left = -1 if sliding_window is None else sliding_window - 1
        self.sliding_window = left, left if self._is_encoder else min(left, 0)

    def _refuse_unsupported(self, kv_cache_dtype: str, extras: dict[str, object]) -> None:
        """vLLM does not ask the backend on a CPU, nor where a model picks the backend itself."""
        if kv_cache_dtype not in PLAIN_CACHES + FP8_CACHES:
            raise NotImplementedError(
                f"kv_cache_dtype: expected one of {', '.join(PLAIN_CACHES + FP8_CACHES)}, "
                f"got {kv_cache_dtype}"
            )
        if envs.VLLM_BATCH_INVARIANT:
            raise NotImplementedError(
                "VLLM_BATCH_INVARIANT: attnkit's last bits may depend on where a prompt is cut"
            )
        if self.dcp_world_size > 1 or self.pcp_world_size > 1:
            raise NotImplementedError("context parallelism: attnkit's backend needs whole caches")
        for name, value in extras.items():
            if value is not None:
                raise NotImplementedError(
                    f"{name}: the model passes this to attnkit's backend, which does not handle it"
                )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._is_encoder and kv_cache.numel() > 0:  # It is empty until memory is measured.
            self._layer.write(key, value, kv_cache, slot_mapping, (layer._k_scale, layer._v_scale))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttnkitMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale: attnkit does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring memory.
            return output.zero_()
        if attn_metadata.has_bidirectional_spans and getattr(layer, "use_mm_prefix", True):
            raise NotImplementedError(
                "mm_req_doc_ranges: attnkit's backend has no bidirectional spans in causal text"
            )
        if self._is_encoder:
            self._layer.encode(query, key, value, attn_metadata, output)
        else:
            scales = layer._k_scale, layer._v_scale
            self._layer.attend(query, kv_cache, attn_metadata, scales, output)
        return output
