"""Compares transformers' model types with eager attention. `make models` runs this file."""

import argparse
import sys
import warnings
import zlib
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import attnkit
import transformers_checks as checks
from transformers_inputs import answer, guesses
from transformers_own_inputs import OWN_INPUTS
from transformers_report import write_page
from transformers_tiny import SHRINKINGS, model_types, tiny_config, tiny_eager_model, with_attnkit

TOLERANCE = 5e-4
GRADIENT_TOLERANCE = 2e-3  # Detectors sample pictures at computed places, which magnifies rounding.
FAILURES = "wrong", "crashes"
# These give BERT a boolean mask, which eager adds to the scores. attnkit and sdpa mask with it.
BOOLEAN_MASKS = "grounding-dino", "mm-grounding-dino"


class Verdict(NamedTuple):
    """`kind` is equal, refused, unreached, untested, wrong or crashes. Only the first two count."""

    kind: str
    detail: str = ""
    inputs: str = ""
    passed: tuple = ()


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _error(actual, expected):
    """The largest relative error of any result. Tokens must be the same."""
    errors = []
    for name, theirs in expected.items():
        ours = actual[name]
        if ours.shape != theirs.shape or not ours.isfinite().all():
            return float("inf")
        if theirs.is_floating_point():
            errors.append(float((ours - theirs).double().norm() / (theirs.double().norm() + 1e-20)))
        elif not ours.equal(theirs):
            return float("inf")
    return max(errors)


def _run(check, model, inputs):
    torch.manual_seed(0)
    return check(model, {name: x.clone() for name, x in inputs.items()})


def _reference(check, eager, inputs):
    expected = _run(check, eager, inputs)
    if not expected or not all(x.isfinite().all() for x in expected.values()):
        raise ValueError("eager gives no finite result")
    return expected


def _first_inputs(eager):
    if eager.config.model_type in OWN_INPUTS:
        holds, make = OWN_INPUTS[eager.config.model_type]
        inputs = make(eager.config)
        _reference(checks.padded, eager, inputs)
        return holds, inputs
    errors = []
    for holds, make in guesses(eager):
        try:
            with torch.no_grad():
                inputs = make() | answer(eager)
            _reference(checks.padded, eager, inputs)
            return holds, inputs
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("it takes inputs of an unknown kind")


def _wrongly_masked(attention, q, k, v, *, return_lse=False, **_):
    """Each query sees the first key alone."""
    first = torch.arange(k.shape[1], device=k.device) == 0
    return attention(q, k, v, mask=attnkit.masks.dense(first), return_lse=return_lse)


@contextmanager
def _quiet_and_offline():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _additive(mask, _):
    return mask.float().log() if mask is not None and mask.dtype == torch.bool else mask


def _first_model(model_type, changes):
    errors = []
    for shrink in SHRINKINGS:
        torch.manual_seed(zlib.crc32(model_type.encode()))
        try:
            config = tiny_config(model_type, shrink, **changes)
            eager = tiny_eager_model(model_type, config)
            return config, eager, *_first_inputs(eager)
        except Exception as error:
            errors.append(error)
    raise errors[0]


@_quiet_and_offline()
def judge(model_type, device="cpu", **changes):
    attnkit.transformers.register()
    try:
        config, eager, holds, inputs = _first_model(model_type, changes)
    except Exception as error:
        return Verdict("untested", _describe(error))
    eager, inputs = eager.to(device), {name: x.to(device) for name, x in inputs.items()}
    mended = checks.eager_with_masks(_additive)
    try:
        with mended if model_type in BOOLEAN_MASKS else nullcontext():
            return _compare(eager, with_attnkit(eager, model_type, config), inputs, holds)
    except Exception as error:
        by_name = isinstance(error, NotImplementedError) and "attention by itself" in str(error)
        return Verdict("refused" if by_name else "crashes", _describe(error), holds)


def _is_apart(actual, eager, inputs):
    try:
        return _error(actual, _reference(checks.one_by_one, eager, inputs)) < TOLERANCE
    except Exception:
        return False


def _compare(eager, ours, inputs, holds):
    passed, attention = [], attnkit.attention
    for check in checks.CHECKS:
        try:
            expected = _reference(check, eager, inputs)
        except Exception:
            if check is checks.padded:
                raise
            continue  # What eager cannot do shows nothing.
        with mock.patch.object(attnkit, "attention", side_effect=attention) as calls:
            actual = _run(check, ours, inputs)
        error = _error(actual, expected)
        for other in checks.ALSO_RIGHT.get(check, []):
            if not error < TOLERANCE:
                error = _error(actual, _run(other, eager, inputs))
        if not error < (GRADIENT_TOLERANCE if check is checks.gradients else TOLERANCE):
            return Verdict("wrong", f"{check.__name__}: error {error:.2g}", holds)
        if calls.called:
            is_mixed = check in checks.ALSO_RIGHT and not _is_apart(actual, eager, inputs)
            passed.append(check.__name__ + "_mixed" * is_mixed)
        if not passed:
            return Verdict("unreached", inputs=holds)

    with mock.patch.object(attnkit, "attention", partial(_wrongly_masked, attention)):
        error = _error(_run(checks.padded, ours, inputs), _run(checks.padded, eager, inputs))
    if error < 10 * TOLERANCE:
        return Verdict("untested", f"a wrong mask gives an error of only {error:.2g}")
    return Verdict("equal", inputs=holds, passed=tuple(passed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="the default is every model type")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--write", action="store_true", help="rewrite docs/models.md")
    arguments = parser.parse_args()
    if arguments.write and arguments.types:
        parser.error("--write takes every model type")
    verdicts = {}
    for name in arguments.types or model_types():
        kind, detail, inputs, passed = verdicts[name] = judge(name, arguments.device)
        print(name, kind, f"({inputs})", *passed, detail, flush=True)
    counts = Counter(verdict.kind for verdict in verdicts.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if arguments.write:
        write_page(verdicts)
    sys.exit(any(counts[kind] for kind in FAILURES))


if __name__ == "__main__":
    main()
