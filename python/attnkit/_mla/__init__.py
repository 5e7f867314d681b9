"""Multi-head latent attention: every head's keys and values are projections of one latent."""

from attnkit._mla.attention import explain_mla, mla_attention, mla_attention_backward
from attnkit._mla.decode import explain_mla_decode, mla_decode

__all__ = [
    "explain_mla",
    "explain_mla_decode",
    "mla_attention",
    "mla_attention_backward",
    "mla_decode",
]
