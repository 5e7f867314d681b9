"""Peers' rates from an earlier run on an H100, for machines where those peers are not installed."""

import json
from pathlib import Path

from bench.results import Row


class RecordedRates:
    def __init__(self) -> None:
        self._data = json.loads(Path(__file__).with_name("recorded_h100.json").read_text())

    @property
    def description(self) -> str:
        return f"{self._data['hardware']}, {self._data['versions']}"

    def annotate(self, row: Row) -> None:
        """Gives `row` the fastest recorded peer, if the same problem was recorded."""
        # What follows a comma says how attnkit is called, which is nothing to a peer.
        problem = row.case.partition(",")[0]
        rates = self._data["rates"].get(f"{row.suite} {problem} {row.stage}")
        units = self._data["units"]
        unit = units.get(f"{row.suite} {row.stage}", units.get(row.suite))
        if rates and row.dtype == self._data["dtype"] and row.unit == unit:
            row.recorded_peer = max(rates, key=rates.get)
            row.recorded_rate = rates[row.recorded_peer]
