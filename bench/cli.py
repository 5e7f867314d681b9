"""The command line."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.case import COMPILE_LIMIT_S, DTYPES, Settings
from bench.results import Report
from bench.runner import NothingToRunError, run
from bench.suites import SUITES
from bench.table import markdown, summary

PEERS = (
    *("cudnn", "flash", "efficient", "fa3", "fa4", "ffpa", "flashmla", "flex", "sdpa", "xla"),
    *("fla", "flashinfer", "flashqla", "transformers", "torch"),
)
DEFAULT_SUITES = {"cuda": ["dense"], "cpu": ["dense", "masks", "decode"]}
DEFAULT_DTYPES = {"cuda": ["bf16"], "cpu": ["fp32", "bf16"]}
DEFAULT_OUT = Path(__file__).with_name("results")


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regex: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Checks attnkit and times it beside other libraries. Writes results.md, "
        "results.json and results.png, and exits with 1 if attnkit raised or was wrong on any row.",
    )
    add = parser.add_argument
    add("--device", choices=["auto", "cuda", "cpu"], default="auto", help="default: a GPU if any")
    add(
        "--suites",
        nargs="+",
        choices=[*SUITES, "all"],
        help="default: dense; on a CPU, masks and decode too",
    )
    add("--filter", type=_regex, default="", metavar="REGEX", help="e.g. 's4096 .* d128 causal'")
    add("--peers", nargs="+", choices=[*PEERS, "none"], help="default: all")
    add("--passes", nargs="+", choices=["fwd", "bwd"], default=["fwd", "bwd"], help="default: both")
    add("--dtype", nargs="+", choices=DTYPES, help="default: bf16; on a CPU, fp32 too")
    add("--rounds", type=int, default=3, help="default: 3")
    add(
        "--compile-limit",
        type=float,
        default=COMPILE_LIMIT_S,
        metavar="SECONDS",
        help="for each process that compiles a peer; default: %(default)g",
    )
    add("--out", type=Path, metavar="FOLDER", help="default: bench/results, or the redrawn file's")
    add("--no-plot", action="store_true", help="write only the table and the JSON")
    add("--redraw", type=Path, metavar="JSON", help="only write the table and plot of a past run")
    return parser


def _measure(args: argparse.Namespace, parser: argparse.ArgumentParser, out: Path) -> Report:
    device = args.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if not 0 < args.compile_limit < 1e6:
        parser.error(f"--compile-limit must be above 0 and below 1e6, got {args.compile_limit}")
    names = args.suites or DEFAULT_SUITES[device]
    suites = [suite for name, suite in SUITES.items() if name in names or "all" in names]
    dtypes = list(dict.fromkeys(args.dtype or DEFAULT_DTYPES[device]))
    settings = Settings(
        torch.device(device), dtypes, args.passes, args.peers, args.rounds, args.compile_limit
    )
    try:
        return run(suites, args.filter, settings, out)
    except NothingToRunError as error:
        parser.error(str(error))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.redraw:
        out = args.out or args.redraw.parent
        try:
            report = Report.load(args.redraw)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--redraw: cannot read results from {args.redraw}: {error!r}")
        out.mkdir(parents=True, exist_ok=True)
        (out / "results.md").write_text(markdown(report))
    else:
        out = args.out or DEFAULT_OUT
        report = _measure(args, parser, out)

    print(f"\n{summary(report)}", flush=True)
    if not args.no_plot:
        from bench.plot import draw  # Importing matplotlib takes seconds on a fresh machine.

        draw(report, out / "results.png")
    print(f"Results are in {out}")
    if report.failures():
        print(f"attnkit raised or was wrong on {len(report.failures())} row(s)", file=sys.stderr)
        return 1
    return 0
