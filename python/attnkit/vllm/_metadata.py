"""Turns vLLM's description of a batch into attnkit's. It launches nothing."""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from attnkit.vllm._tensors import Step


@dataclass  # vLLM's wrappers subclass it and add attributes, so it is not frozen.
class AttnkitMetadata(Step):
    has_bidirectional_spans: bool = False


class AttnkitMetadataBuilder(AttentionMetadataBuilder[AttnkitMetadata]):
    # The kernels read every length on the device, so one graph serves any mix of requests.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if getattr(vllm_config.model_config, "rswa_window", None) is not None:
            raise NotImplementedError("rswa_window: attnkit's backend has no reference window")

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttnkitMetadata:
        """A common prefix is in every request's block table too, so it needs no handling."""
        batch = common_attn_metadata
        if not isinstance(batch.causal, bool):
            raise NotImplementedError(
                "causal: attnkit's backend takes one flag for a batch, not one for each request"
            )
        # Some of vLLM's runners leave padding requests in one of these and not in the others.
        requests = batch.num_reqs
        return AttnkitMetadata(
            tokens=batch.num_actual_tokens,
            query_starts=batch.query_start_loc[: requests + 1],
            seq_lens=batch.seq_lens[:requests],
            block_table=batch.block_table_tensor[:requests],
            causal=batch.causal,
            has_bidirectional_spans=any((batch.mm_req_doc_ranges or {}).values()),
        )

    def update_draft_decode_metadata(self, metadata: AttnkitMetadata) -> None:
        """The metadata is views of the buffers that the drafter has just updated."""
