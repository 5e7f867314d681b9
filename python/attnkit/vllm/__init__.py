"""attnkit as an attention backend of vLLM.

Every process of vLLM runs `register`, whichever backend it uses, so that only gives a name.
"""

import os
from typing import Any

__all__ = ["BACKEND", "NAME", "register"]

NAME = "ATTNKIT"
BACKEND = "attnkit.vllm.backend.AttnkitBackend"


def register() -> None:
    """Makes `--attention-backend ATTNKIT` available. vLLM calls this through an entry point."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        return  # An error here would stop an older vLLM that never asked for attnkit.
    if not hasattr(AttentionBackendEnum, "register"):
        return
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, BACKEND)
        # A spawned engine unpickles its configuration before it loads the plugins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_registered_member, ())
    # vLLM's CPU platform takes this backend, whichever is asked for.
    if os.environ.get("ATTNKIT_VLLM_CPU") == "1":
        register_backend(AttentionBackendEnum.CPU_ATTN, BACKEND)


def _registered_member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[NAME]
