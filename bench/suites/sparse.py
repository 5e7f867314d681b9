"""Each query selects its own keys: among latents, in blocks, and beside a window."""

from dataclasses import replace

from bench.attention.problem import Shape
from bench.case import BACKWARD, Case, Suite, by_device
from bench.mla.decode import RANK, WIDTH
from bench.sparse.cases import also_for_each_query, sparse_case
from bench.sparse.decode import fp8_step_case
from bench.sparse.problem import Selection

TOP = 2048
LATENT_PEERS = ("cudnn", "flashmla")
# A dense mask of this many tokens takes 1 GiB.
_LONGEST_DENSE_MASK = 32768


def latents(heads: int, queries: int = 4096) -> Selection:
    return Selection(Shape(1, queries, 32768, heads, 1, WIDTH, v_dim=RANK), TOP, values="v_dim")


def two_gradients(heads: int) -> Case:
    selection = replace(latents(heads), values="v a view of k")
    return sparse_case(selection, "latents", ["cudnn"], passes=BACKWARD).in_table("other")


def qwen4(tokens: int) -> Selection:
    return Selection(Shape(1, tokens, tokens, 16, 2, 256, causal=True), TOP, block=4)


def qwen4_case(tokens: int, alike: bool = False) -> Case:
    selection = replace(qwen4(tokens), alike=alike)
    case = sparse_case(selection, "Qwen4", dense_mask=tokens <= _LONGEST_DENSE_MASK)
    return also_for_each_query(case, tokens).in_table("groups")


def deepseek_v4(tokens: int, heads: int = 64, top: int = 512) -> Selection:
    """One compressed key for four tokens, and then the tokens' own keys."""
    shape = Shape(1, tokens, tokens // 4 + tokens, heads, 1, RANK, causal=True)
    return Selection(shape, top, values="k is v", window=128)


LARGE_BLOCKS = Selection(
    Shape(1, 32768, 32768, 64, 4, 128, causal=True), TOP, block=128, each_kv_head=True
)

GPU = [
    sparse_case(latents(128), "latents", LATENT_PEERS),
    sparse_case(latents(64), "latents", LATENT_PEERS),
    fp8_step_case(128, 8192, heads=128, queries=2, top=TOP, peers=["flashmla"]),
    fp8_step_case(128, 8192, heads=64, queries=1, top=TOP, peers=["flashmla"]),
    two_gradients(128),
    two_gradients(64),
    sparse_case(latents(16), "latents", LATENT_PEERS).in_table("other"),
    sparse_case(replace(latents(16), alike=True), "latents", LATENT_PEERS).in_table("other"),
    sparse_case(deepseek_v4(8192), "DeepSeek-V4", LATENT_PEERS).in_table("other"),
    sparse_case(latents(128), "latents", ["cudnn"], deterministic=True).in_table("other"),
    *map(qwen4_case, (4096, 8192, 32768, 65536, 131072, 262144)),
    *(qwen4_case(tokens, alike=True) for tokens in (32768, 262144)),
    sparse_case(qwen4(32768), "Qwen4", deterministic=True).in_table("other groups"),
    sparse_case(LARGE_BLOCKS, "MiniMax-M3").in_table("other groups"),
]
CPU = [sparse_case(latents(16, queries=128), "latents", dense_mask=True)]

SPARSE = Suite(
    "sparse",
    "Each query has its own random keys, unsorted and without repeats; under `causal` they are "
    "among its past. Where neighbours are alike, any two of 64 have four fifths of them in common. "
    "attnkit plans inside the timing. `latents` are `attention(q, kv, None, "
    "v_dim=512)` unless the row says that v is a view of k, whose two gradients autograd adds. "
    "DeepSeek-V4 selects among a quarter as many compressed keys. Tables of `groups` count the "
    "selected rows of K and V once for each query, in either pass. `dense mask` is attnkit with "
    "the same selection as `masks.dense`. `cudnn` is the sparse kernels of cuDNN's frontend and "
    "`flashmla` is FlashMLA; both get a window as part of each query's list. Decode rows read "
    "656-byte fp8 rows from shuffled pages through `attnkit.compat.flash_mla`, and on a GPU replay "
    "a CUDA graph. The check covers a sample of the queries in fp64, with their share of every "
    "key's gradient, and all results against a peer if one ran.",
    by_device(GPU, CPU),
)
