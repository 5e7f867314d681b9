"""Softcap, ALiBi, dropout, biases, padding and sinks, as models use them."""

from dataclasses import replace

from bench.attention import attn_masks
from bench.attention.modified import Modified
from bench.attention.patterns import dense, window
from bench.attention.problem import Shape
from bench.case import Suite, by_device

SOFTCAP, DROPOUT = 50.0, 0.1
BIAS_PEERS = ("cudnn", "efficient")

GEMMA = Shape(4, 4096, 4096, 32, 16, 128, causal=True)
GPT_2 = Shape(16, 1024, 1024, 12, 12, 64, causal=True)
GPT_OSS = Shape(2, 8192, 8192, 64, 8, 64)
LONG = Shape(4, 4096, 4096, 16, 16, 128)
BERT = Shape(64, 512, 512, 12, 12, 64)


def masked(label: str, shape: Shape, attn_mask: attn_masks.AttnMask) -> Modified:
    return Modified(label, dense(shape), BIAS_PEERS, attn_mask=attn_mask)


def with_dropout(row: Modified) -> Modified:
    return replace(row, label=f"{row.label} + dropout", dropout_p=DROPOUT)


def deterministic(row: Modified) -> Modified:
    return replace(row, peers=(), deterministic=True)


def on_a_cpu(row: Modified, length: int = 512, keys: int = 128) -> Modified:
    """Smaller, with `keys` in any window, and beside SDPA where that takes the modifier."""
    group = row.plain.shape.heads // row.plain.shape.kv_heads
    shape = Shape(2, length, length, 2 * group, 2, row.plain.shape.dim, row.plain.shape.causal)
    plain = window(shape, keys) if row.plain.masked else dense(shape)
    return replace(row, plain=plain, peers=["sdpa"] if "cudnn" in row.peers else [])


T5 = masked("T5 trained bias", replace(BERT, batch=32), attn_masks.trained_bias)
PADDED = masked("BERT additive padding", BERT, attn_masks.additive_padding)

MODELS = [
    Modified("Gemma-2 softcap", dense(GEMMA), ["fa3"], softcap=SOFTCAP),
    Modified("ALiBi", dense(GEMMA), ["flex"], alibi=True),
    Modified("GPT-2 dropout", dense(GPT_2), ["cudnn", "flash"], dropout_p=DROPOUT),
    T5,
    masked("AlphaFold pair bias", Shape(384, 384, 384, 4, 4, 32), attn_masks.trained_bias),
    masked("fixed bias", LONG, attn_masks.fixed_bias),
    PADDED,
    Modified("GPT-OSS", window(GPT_OSS, 128), ["fa3"], sinks=True),
]
TABLES = {
    "boolean": [
        masked("BERT boolean padding", BERT, attn_masks.boolean_padding),
        masked("boolean causal matrix", LONG, attn_masks.causal_matrix),
    ],
    "combined": [
        with_dropout(T5),
        with_dropout(PADDED),
        Modified("softcap", window(replace(GEMMA, causal=False), 1024), ["fa3"], softcap=SOFTCAP),
    ],
    "deterministic": [
        deterministic(replace(T5, label="deterministic trained bias")),
        deterministic(masked("deterministic key bias", LONG, attn_masks.trained_key_bias)),
    ],
}

GPU = [
    *(row.case for row in MODELS),
    *(row.case.in_table(table) for table, rows in TABLES.items() for row in rows),
    *(row.memory_case for row in TABLES["deterministic"]),
]
CPU = [
    *(on_a_cpu(row).case for row in MODELS),
    *(on_a_cpu(row).case.in_table(table) for table, rows in TABLES.items() for row in rows),
]

MODIFIERS = Suite(
    "modifiers",
    f"Each peer is given the row's modifiers. Softcap is {SOFTCAP:g} and dropout {DROPOUT}. Rows "
    "with a bias, padding or a matrix call `attnkit.scaled_dot_product_attention` and count the "
    "full square. Trained biases are `[1,H,S,S]`, or `[1,H,1,S]` for keys; they require a gradient "
    "in the forward too, and get it in the backward. The fixed bias and the causal matrix are "
    "`[B,1,S,S]`. Padding is `[B,1,1,S]` with lengths `S - 7 * b`, and additive padding holds the "
    "dtype's least value. GPT-OSS has fixed sinks in attnkit and none in `fa3`. Deterministic rows "
    "call `attention`, beside its `default` backward; `peak` is the GPU memory of both passes "
    "beyond inputs, the output and their gradients. Under dropout each library is checked with "
    "the probabilities that it dropped.",
    by_device(GPU, CPU),
)
