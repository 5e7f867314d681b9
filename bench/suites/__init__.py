"""The suites. To add one, define a `Suite` in this package and list it here."""

from bench.suites import dense, deterministic, masks, modifiers

SUITES = {module.SUITE.name: module.SUITE for module in (dense, masks, deterministic, modifiers)}
