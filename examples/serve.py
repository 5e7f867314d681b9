"""Serves several requests at once from a paged KV cache, and checks them against the stock model.

The loop and its calls of attnkit are in serving_engine.py.
"""

import sys
from collections.abc import Sequence
from itertools import count
from string import ascii_uppercase

import torch
from pretrained import TEXT, load_chosen, model_parser
from serving_engine import Engine, PoolTooSmallError, Request
from stock_comparison import compare_with_stock

PREFIX_PARAGRAPHS = 2

# The step at which each request arrives, how many tokens it wants, and how it continues the prefix.
WORKLOAD = [
    (0, 20, "The Rabbit"),
    (
        0,
        10,
        "Alice jumped up and ran after it, across the field and through a gap in the hedge, until "
        "she came to a little wooden door that she had never seen before. Behind it was",
    ),
    (3, 16, '"Where are you going in such a hurry?" she asked. The Rabbit stopped and said,'),
    (
        6,
        12,
        "Her sister, who had noticed nothing at all, turned over another page. It was a very long "
        "book about the kings and queens of England, and the afternoon was so warm that she had "
        "read the same line three times. When at last she looked up,",
    ),
    (9, 6, "It was nearly time for tea, and"),
    (15, 12, "That night Alice dreamed of"),
]


def serve(engine: Engine, arrivals: dict[Request, int]) -> None:
    """Runs until every request is done, and prints what each step was made of."""
    print("\nTokens fed in each step: 1 is a decode step, more a prefill chunk, and . is waiting.")
    print(
        "step" + "".join(f"{name:>4}" for name in ascii_uppercase[: len(arrivals)]), " free pages"
    )
    for step in count():
        for request, arrival in arrivals.items():
            if arrival == step:
                engine.submit(request)
        fed = engine.step()
        cells = [len(fed[r]) if r in fed else "." if r in engine.waiting else "" for r in arrivals]
        print(f"{step:4}" + "".join(f"{cell:>4}" for cell in cells), f"{len(engine.free_pages):11}")
        if step >= max(arrivals.values()) and not engine.running and not engine.waiting:
            return


def main(argv: Sequence[str] | None = None) -> int:
    parser = model_parser(__doc__)
    parser.add_argument("--pages", type=int, default=20, help="the size of the pool")
    parser.add_argument("--page-size", type=int, default=8, help="tokens in a page")
    parser.add_argument("--chunk", type=int, default=16, help="the longest prefill chunk")
    args = parser.parse_args(argv)
    if min(args.pages, args.page_size, args.chunk) < 1:
        parser.error("--pages, --page-size and --chunk must be at least 1")
    # fp16 has three more bits than bf16 with which to tell close logits apart.
    model, tokenizer = load_chosen(args, gpu_dtype=torch.float16)

    paragraphs = TEXT.read_text().split("\n\n")[:PREFIX_PARAGRAPHS]
    prefix = tokenizer.encode("\n\n".join(paragraphs))
    arrivals = {
        Request(tokenizer.encode(f"\n\n{text}", add_special_tokens=False), new_tokens): step
        for step, new_tokens, text in WORKLOAD
    }
    print(f"The shared prefix is {len(prefix)} tokens of Alice's Adventures in Wonderland")
    engine = Engine(model, prefix, args.pages, args.page_size, args.chunk)
    try:
        serve(engine, arrivals)
    except PoolTooSmallError as error:
        parser.error(f"--pages: {error}")

    verdicts = []
    for name, request in zip(ascii_uppercase, arrivals, strict=False):
        prompt, generated = prefix + request.prompt, request.generated
        verdicts.append(compare_with_stock(model, prompt, generated, request.max_new_tokens))
        print(f"\n{name}  {tokenizer.decode(request.prompt).strip()}")
        print(f"-> {tokenizer.decode(generated)!r}\n   {verdicts[-1].explanation}")

    identical = sum(verdict.identical for verdict in verdicts)
    wrong = sum(not verdict.acceptable for verdict in verdicts)
    print(
        f"\n{identical} of {len(verdicts)} continuations equal the stock model's greedy output; "
        f"{len(verdicts) - identical - wrong} differ after a near-tie and {wrong} are wrong."
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
