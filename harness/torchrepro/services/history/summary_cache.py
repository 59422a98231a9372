"""Summaries of runs, kept between builds, so that one more night costs one night's reading."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchrepro.services.cache import digest, root
from torchrepro.services.history.summaries import Packed

_FORMAT = 5
_TABLE = "summaries(stamp TEXT PRIMARY KEY, facts TEXT, layout BLOB, numbers BLOB)"


class Cache:
    """A cache that is missing, damaged or unwritable costs time, and changes no result."""

    def __init__(self, folders: Sequence[Path]) -> None:
        name = digest(sorted(str(each.resolve()) for each in folders))
        self._path = root() / "dashboard" / f"{name}-{_FORMAT}.sqlite"

    def load(self) -> dict[str, Packed]:
        try:
            with contextlib.closing(self._connect()) as database:
                return {row[0]: row[1:] for row in database.execute("SELECT * FROM summaries")}
        except (OSError, sqlite3.OperationalError):
            return {}
        except sqlite3.DatabaseError:
            with contextlib.suppress(OSError):
                self._path.unlink()
            return {}

    def update(self, added: Mapping[str, Packed], gone: set[str]) -> None:
        with (
            contextlib.suppress(OSError, sqlite3.Error),
            contextlib.closing(self._connect()) as database,
            database,
        ):
            database.executemany(
                "DELETE FROM summaries WHERE stamp = ?", [(each,) for each in gone]
            )
            rows = [(name, *packed) for name, packed in added.items()]
            database.executemany("REPLACE INTO summaries VALUES (?, ?, ?, ?)", rows)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self._path)
        database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
        return database


def stamp(path: Path) -> str:
    """A key that changes whenever the file does."""
    status = path.stat()
    return digest([os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
