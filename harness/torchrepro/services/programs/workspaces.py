"""The user's folders for several runs, each of which finds them as they are and leaves them so."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchrepro.model.errors import StackError
from torchrepro.model.programs.commands import Command
from torchrepro.shared.folder_view import FolderView

_MOST_ENTRIES, _MOST_IN_A_FOLDER = 20_000, 2_000
"""The search for links ends there, so that a large data set costs no more than a small one."""


@dataclass(frozen=True)
class Workspace:
    folders: tuple[Path, ...]
    is_copied: bool = False
    """Whether a run works in a copy of the working folder, for want of namespaces."""

    @classmethod
    def of(cls, *commands: Command, is_copied: bool = False) -> Workspace:
        """The working folder, those that its links lead to, and those that the commands name."""
        here = Path.cwd()
        if is_copied:
            return cls((here,), is_copied=True)
        others = {e.resolve() for e in itertools.chain(_linked(here), *map(_named, commands))}
        wanted = {here, *(each for each in others if each.name and os.access(each, os.W_OK))}
        found = cls(tuple(sorted(each for each in wanted if wanted.isdisjoint(each.parents))))
        with found.fresh() as view:
            _try(view)
        return found

    @contextlib.contextmanager
    def fresh(self, *shared: Path) -> Iterator[FolderView]:
        """The view for one run. What the run writes lasts only in the `shared` folders."""
        with scratch_folder() as scratch:
            if self.is_copied:
                yield FolderView(str(_copy(self.folders[0], scratch, shared)))
                return
            mounts = {Path(each.mountpoint) for each in psutil.disk_partitions(all=True)}
            inner = sorted(e for e in mounts if not set(e.parents).isdisjoint(self.folders))
            paths = (self.folders, inner, map(Path.resolve, shared))
            yield FolderView(os.getcwd(), str(scratch), *(tuple(map(str, e)) for e in paths))


def _try(view: FolderView) -> None:
    """So that a refusal comes before any work, and with its cause."""
    with tempfile.TemporaryFile("w+") as said:

        def enter() -> None:
            try:
                view.enter()
            except OSError as error:
                print(f"{error.filename} ({error.strerror})", end="", file=said, flush=True)

        subprocess.run(["/bin/sh", "-c", ":"], preexec_fn=enter)
        said.seek(0)
        if refused := said.read():
            raise StackError(
                "each run must start from the same files and leave yours alone, but this system "
                f"refuses {refused}. That takes user namespaces, and no mount inside the folder. "
                "Or pass --copy-folder, to run in copies of the working folder"
            )


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torchrepro-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def _named(command: Command) -> Iterator[Path]:
    words = [word.rpartition("=")[2] for word in (command.target, *command.arguments)]
    yield from map(Path, filter(os.path.isdir, words))
    if command.script:
        yield Path(command.script).resolve().parent


def _linked(top: Path) -> Iterator[Path]:
    """Those nearest to the top are found first."""

    def entries() -> Iterator[os.DirEntry[str]]:
        folders = [top]
        for folder in itertools.filterfalse(is_environment, folders):
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                for entry in itertools.islice(listing, _MOST_IN_A_FOLDER):
                    if entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                        folders.append(Path(entry))
                    yield entry

    for entry in itertools.islice(entries(), _MOST_ENTRIES):
        if entry.is_symlink() and os.path.isdir(entry):
            yield Path(entry)
        elif entry.is_symlink() and os.path.isfile(entry):
            yield Path(entry).resolve().parent


def _copy(folder: Path, scratch: Path, shared: Iterable[Path]) -> Path:
    own = [each.name for each in (scratch, *shared)]
    copy = scratch / (folder.name or "root")
    try:
        return shutil.copytree(folder, copy, symlinks=True, ignore=shutil.ignore_patterns(*own))
    except shutil.Error as error:
        source, _, why = error.args[0][0]
        raise StackError(f"{source}: cannot be copied for a run: {why}") from None
