"""Small GPU cases that reach each kernel, for compute-sanitizer.

Run them with PYTORCH_NO_CUDA_MEMORY_CACHING=1, so that each array is an allocation of its own.
"""

import pytest

from checking import check_attention
from targets import EVERY_GPU, GPU, ONE_GPU, Target, on

pytestmark = pytest.mark.sanitizer


@on(EVERY_GPU)
def test_causal_grouped_queries(target):
    check_attention(*target.qkv(210, 197, batch=1, kv_heads=1), causal=True)


@on([*GPU, Target("cuda", "fp32", 1), Target("cuda", "bf16", 576)])
def test_full(target):
    check_attention(*target.qkv(65, 401, batch=1))


@on(ONE_GPU)
def test_inputs_that_need_a_copy(target):
    check_attention(*(target.randn(1, 70, 2, target.dim + 1)[..., 1:] for _ in range(3)))
