"""Saying how far a long run has come, and how long it has left."""

from __future__ import annotations

import time

import pytest

from torchrepro.model import text
from torchrepro.model.running import scheduling

# A line comes this often, or in a run of hours once for each tenth of the time so far.
_EVERY_S = 20.0


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        has_terminal = config.pluginmanager.has_plugin("terminalreporter")
        self._terminal = config.get_terminal_writer() if has_terminal else None
        self._began = time.monotonic()
        self._due = _EVERY_S
        self._cells = 0
        self._done = self._kept = 0.0

    def add(self, share: float, *, is_kept: bool) -> None:
        """For each cell that ends, with its expected share of the run's time."""
        self._cells += share > 0  # A cell that is skipped has none.
        self._kept += share * is_kept
        self._done += share * (not is_kept)
        elapsed = time.monotonic() - self._began
        left = scheduling.seconds_left(elapsed, self._done, self._kept)
        if elapsed >= self._due and left and left >= 1 and self._terminal:
            self._due = elapsed + max(_EVERY_S, elapsed / 10)
            if self._terminal.width_of_current_line:
                self._terminal.line()
            cells = text.counted(self._cells, "cell")
            self._terminal.line(f"{cells} in {_clock(elapsed)}; about {_clock(left)} left")
            self._terminal.flush()


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
