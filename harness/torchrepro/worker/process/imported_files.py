"""Noting the user's own files as they are imported, so that a later edit is noticed."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from torchrepro.shared.messages.progress import Imported
from torchrepro.worker.watch import places

_path_stats = importlib.machinery.SourceFileLoader.path_stats


class ImportedFiles:
    def __init__(self, send: Callable[[Imported], None]) -> None:
        """Each message has all files so far, and is sent at once, since a crash may follow."""
        self._send, self._started = send, time.time()
        self._digests: dict[str, str] = {}

        def path_stats(loader: Any, path: str) -> Any:
            with contextlib.suppress(OSError):  # The import then fails as it would have.
                self.add(path)
            return _path_stats(loader, path)

        # The loader calls it for each source file, and it is in no traceback of a failed import.
        importlib.machinery.SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign, assignment]

    def add(self, path: str) -> None:
        path = os.path.abspath(path)
        if places.is_users(path) and os.path.isfile(path) and not self._is_generated(path):
            self._digests[path] = Imported.digest(path)
            self.send()

    def send(self) -> None:
        if self._digests:
            self._send(Imported(dict(self._digests)))

    def _is_generated(self, path: str) -> bool:
        return os.path.getmtime(path) > self._started and path.startswith(tempfile.gettempdir())
