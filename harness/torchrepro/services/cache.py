"""The cache of built environments.

A conda environment cannot be moved, so an entry is built in place, and counts only once its
record says that it is ready. The record is also what marks a folder as ours to remove.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torchrepro.model import text
from torchrepro.model.errors import StackError
from torchrepro.model.text import Progress
from torchrepro.services import files, locks
from torchrepro.services.hashing import digest as digest

_RECORD = "torchrepro-entry.json"
_in_use: dict[Path, IO[str]] = {}


def root() -> Path:
    if chosen := os.environ.get("TORCHREPRO_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchrepro")


@dataclass(frozen=True)
class Build:
    folder: Path
    title: str
    ready: bool
    last_used: float

    def size(self) -> int:
        stats = [
            os.lstat(os.path.join(parent, name))
            for parent, _, names in os.walk(self.folder)
            for name in names
        ]
        return sum({each.st_ino: each.st_blocks * 512 for each in stats}.values())


def obtain(
    title: str,
    recipe: Mapping[str, Any],
    build: Callable[[Path], None],
    gib: float,
    say: Progress,
) -> Path:
    """The folder that `build` filled, now or earlier. It is safe from pruning until we exit."""
    folder = root() / "builds" / f"{re.sub(r'[^a-z0-9.]+', '-', title.lower())}-{digest(recipe)}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    if folder not in _in_use:
        _in_use[folder] = _lock_file(folder, "use").open("a")
        fcntl.flock(_in_use[folder], fcntl.LOCK_SH)
    if locks.is_held(_lock_file(folder, "build")) and not _is_ready(folder):
        say(f"{title}: waiting for another process that is building it")
    with locks.locked(_lock_file(folder, "build")):
        if not _is_ready(folder):
            _build(folder, title, build, gib)
        os.utime(folder / _RECORD)
    return folder


def _build(folder: Path, title: str, build: Callable[[Path], None], gib: float) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # A killed build may have left it.
    free = shutil.disk_usage(folder.parent).free
    if free < gib * 2**30:
        raise StackError(
            f"{title} needs about {text.size(gib * 2**30)} of disk, and {root()} has "
            f"{text.size(free)} free. Run `torchrepro env prune`, or set TORCHREPRO_CACHE"
        )
    try:
        folder.mkdir()
        _record(folder, title, ready=False)
        build(folder)
        _record(folder, title, ready=True)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def entries() -> Iterator[Build]:
    for folder in sorted((root() / "builds").glob("*")):
        if not folder.is_symlink() and (entry := _entry(folder)):
            yield entry


def remove(entry: Build) -> bool:
    """False if a process is building or using it."""
    with contextlib.ExitStack() as held:
        if not locks.take(_lock_file(entry.folder, "use"), held):
            return False
        with contextlib.suppress(OSError):  # If this is interrupted, what is left must not count.
            _record(entry.folder, entry.title, ready=False)
        shutil.rmtree(entry.folder)
    return True


def remembered(question: object, ask: Callable[[], str], *, refresh: bool) -> str:
    """The last answer, so that a built environment needs no network and stays what it was."""
    path = root() / "versions" / digest(question)
    if not refresh:
        with contextlib.suppress(OSError):
            return path.read_text()
    answer = ask()
    files.replace_text(path, answer)
    return answer


def _lock_file(folder: Path, purpose: str) -> Path:
    return folder.with_name(f".{folder.name}.{purpose}")


def _record(folder: Path, title: str, *, ready: bool) -> None:
    files.replace_text(folder / _RECORD, json.dumps({"format": 1, "title": title, "ready": ready}))


def _entry(folder: Path) -> Build | None:
    try:
        record = json.loads((folder / _RECORD).read_text())
        return Build(folder, record["title"], record["ready"], (folder / _RECORD).stat().st_mtime)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_ready(folder: Path) -> bool:
    entry = _entry(folder)
    return entry is not None and entry.ready
