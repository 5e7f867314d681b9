"""FlashAttention-3's functions, on PyTorch tensors."""

from attnkit.compat.flash_attn_3 import flash_attn_interface as flash_attn_interface
from attnkit.compat.flash_attn_3._combine import flash_attn_combine
from attnkit.compat.flash_attn_3._kvcache import flash_attn_with_kvcache, get_scheduler_metadata
from attnkit.compat.flash_attn_3._training import (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)

# Programs choose their calls by it.
__version__ = "3.0.0"

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
