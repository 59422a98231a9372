"""Noting each distinct warning that the program shows, with the user's line."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from torchrepro.shared.logs.lockstep_log import Warned
from torchrepro.worker.watch import places
from torchrepro.worker.watch.observer import Observer
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.watch import Watch

_MOST_WARNINGS = 200
_MOST_CHARACTERS = 500


class Warnings(Observer):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._seen: set[tuple[str, str]] = set()
        self._undo = contextlib.ExitStack()
        # Unlike `showwarning`, this outlasts a `catch_warnings`, such as pytest's.
        Patches(self._undo).around(warnings, "_showwarnmsg", self._show)

    def close(self, interrupted: bool) -> None:
        self._undo.close()

    def _show(self, original: Any, warning: warnings.WarningMessage) -> None:
        found = (warning.category.__name__, str(warning.message)[:_MOST_CHARACTERS])
        if found not in self._seen and len(self._seen) < _MOST_WARNINGS:
            self._seen.add(found)
            place = self._watch.places.of(places.stack(sys._getframe()))
            self._watch.write(Warned(*found, place.line if place else None))
        original(warning)


def observer(watch: Watch, options: Mapping[str, Any]) -> Warnings:
    return Warnings(watch)
