"""Prints attnkit's build and devices, and checks every operation on each device in reach."""

import argparse
import sys
from collections.abc import Sequence

import attnkit
from attnkit import _inventory, _self_check
from attnkit._trials import TRIALS


def _print_row(label: str, value: str) -> None:
    # What is already known survives a crash in the next row.
    print(f"  {label:<22} {value}", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m attnkit", description=__doc__).parse_args(arguments)
    print(f"attnkit {attnkit.__version__}")
    try:
        for label, value in _inventory.facts():
            _print_row(label, value)
    except Exception as error:
        print(f"FAILED: {type(error).__name__}: {error}")
        return 1
    failed = False
    for trial in TRIALS:
        print(f"{trial.title}, against NumPy in fp64")
        for verdict in _self_check.verdicts(trial):
            _print_row(verdict.label, verdict.text)
            failed |= verdict.failed
    print("FAILED" if failed else "OK")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
