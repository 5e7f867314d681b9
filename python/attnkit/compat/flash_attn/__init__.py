"""FlashAttention-2's functions, on PyTorch tensors."""

from attnkit.compat.flash_attn import bert_padding as bert_padding
from attnkit.compat.flash_attn import flash_attn_interface as flash_attn_interface
from attnkit.compat.flash_attn._batched import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
)
from attnkit.compat.flash_attn._kvcache import flash_attn_with_kvcache
from attnkit.compat.flash_attn._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

# Programs choose their calls by it.
__version__ = "2.8.4"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
