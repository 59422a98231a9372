"""The result store: one append-only JSON Lines file for each run."""

import contextlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from torchrepro import __version__
from torchrepro.model import migrations, text
from torchrepro.model.cells.records import FORMAT, Cell, Header, Run
from torchrepro.model.errors import StackError, UserError
from torchrepro.services import files
from torchrepro.services.history import attempts
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.stacks import Stack
from torchrepro.shared.suggestions import unknown

SUFFIXES = (".jsonl", ".jsonl.gz")
_MOST_BYTES = 128 << 20
_MOST_HEADER_BYTES = 64 << 10  # A real one has under a thousand.
T = TypeVar("T")


class UnknownRunError(UserError):
    """No run has that name."""


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(stamp: str) -> datetime:
    """Raises `ValueError` for a `started` that is no time."""
    try:
        when = datetime.fromisoformat(stamp.replace("Z", "+00:00"))
        when = when.replace(tzinfo=when.tzinfo or timezone.utc).astimezone(timezone.utc)
        if when.year >= 1970:
            return when
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"started: {stamp[:60]!r} is not a time")


def new_header(stack: Stack, *, environment: str | None = None, seed: int = 0) -> Header:
    started = now()
    stamp = started[:19].replace("-", "").replace(":", "").replace("T", "-")
    name = f"{stamp}-{secrets.token_hex(3)}"
    return Header(name, started, stack, environment, __version__, seed)


def ensure_writable(folder: Path) -> None:
    with files.explained(folder, "results cannot be written there"):
        files.try_writing(folder)


def line_of(record: Header | Cell) -> bytes:
    kind = {"kind": "cell"} if isinstance(record, Cell) else {"kind": "run", "format": FORMAT}
    return json.dumps({**kind, **encode(record)}, allow_nan=False).encode() + b"\n"


class RunWriter:
    """Writes each line as it comes, so that a killed run keeps every finished cell."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.path = folder / f"{header.id}.jsonl"
        self._written = 0
        self._pending = b""
        self._append(line_of(header))

    def add(self, cell: Cell) -> None:
        self._append(line_of(cell))

    def end(self) -> None:
        self._append(json.dumps({"kind": "end", "finished": now()}).encode() + b"\n")

    def rescue(self) -> None:
        """Raise if lines are still unwritten, after saving the whole run elsewhere if possible."""
        if problem := self._flush():
            self._save_elsewhere(problem)

    def _save_elsewhere(self, problem: str | None) -> None:
        try:
            head = self.path.read_bytes()[: self._written] if self._written else b""
            copy = Path(tempfile.mkdtemp(prefix="torchrepro-results-")) / self.path.name
            copy.write_bytes(head + self._pending)
            kept = f"the whole run is saved as {copy}"
        except OSError:
            kept = "the cells after that point are only in the output above"
        raise UserError(f"{self.path}: cannot be written: {problem}; {kept}")

    def _append(self, line: bytes) -> None:
        self._pending += line
        self._flush()

    def _flush(self) -> str | None:
        """What a full disk refuses waits in memory, and goes out with the next line."""
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                while self._pending:
                    count = os.write(descriptor, self._pending)
                    self._written += count
                    self._pending = self._pending[count:]
            finally:
                os.close(descriptor)
        except OSError as error:
            return error.strerror
        return None


def among(paths: Iterable[Path]) -> dict[str, Path]:
    """The files of runs by their ids. Of two copies, the packed one may be half written."""
    runs = [path for path in sorted(paths, reverse=True) if path.name.endswith(SUFFIXES)]
    return dict(sorted({path.name.rpartition(".jsonl")[0]: path for path in runs}.items()))


def as_stored(path: Path) -> Path:
    """A run is still found by its first name after `gzip` has packed it."""
    packed = Path(f"{path}.gz")
    return packed if os.path.exists(packed) and not os.path.exists(path) else path


def read_run(path: Path) -> Run:
    return Run(*read_records(as_stored(path), cell_of))


def cell_of(record: migrations.Record) -> Cell:
    return decode(Cell, migrations.cell(record))


def read_records(
    path: Path, read_cell: Callable[[Any], T]
) -> tuple[Header, tuple[T, ...], str | None]:
    """A run that was cut short, even in the middle of a line, keeps its whole cells."""
    lines = files.read_text(path, _MOST_BYTES).split("\n")
    header, cells, finished = None, [], None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            if header and number == len(lines):
                break
            raise UserError(f"{path}: line {number} is not a JSON record") from None
        kind = record.get("kind") if isinstance(record, dict) else None
        try:
            if header is None:
                header = _header(record, kind)
            elif kind == "cell":
                cells.append(read_cell(record))
            elif kind == "end":
                finished = str(record.get("finished", header.started))
            elif kind == "run":
                raise ValueError("a second run starts here; keep one run in each file")
            else:
                raise ValueError("its kind is none of run, cell and end")
        except ValueError as error:
            raise UserError(f"{path}: line {number}: {error}") from None
    if header is None:
        raise UserError(f"{path}: the file is empty")
    return header, tuple(cells), finished


def find_run(name: str, folder: Path) -> Run:
    """By file, by the start of its id, as `latest`, or as `latest~N` for N runs before that."""
    if Path(name).is_file() or name.endswith(SUFFIXES) or os.sep in name:
        return read_run(Path(name))
    if back := re.fullmatch(r"latest(?:~(\d{1,9}))?", name):
        # Subfolders are left out, since they hold other people's runs.
        entries = [*among(folder.glob("*")).values(), *folder.glob(attempts.PATTERN)]
        paths = sorted(entries, key=_started, reverse=True)
        if int(back[1] or 0) >= len(paths):
            raise UserError(f"{name}: {folder} holds {text.counted(len(paths), 'run')}")
        path = paths[int(back[1] or 0)]
        if path.match(attempts.PATTERN):
            raise StackError(
                f"{name} is an attempt that could not start: {attempts.stored(path, 'message')}\n"
                f"Run it again, name a run by its id, or remove {path}"
            )
        return read_run(path)
    everything = among(folder.rglob("*"))
    found = [name] if name in everything else [each for each in everything if each.startswith(name)]
    if not found:
        raise UnknownRunError(f"{folder}: {unknown('run', name, everything)}")
    if len(found) > 1:
        raise UserError(f"{name} starts the ids of {len(found)} runs: {', '.join(found[:5])}")
    return read_run(everything[found[0]])


def read_header(path: Path) -> Header | None:
    """The header of a file that may be damaged or too new, if its first line still holds one."""
    try:
        start = files.decoded(files.read_start(path, _MOST_HEADER_BYTES), errors="replace")
        record = json.loads(start.lstrip().partition("\n")[0])
        header = decode(Header, migrations.run_header(record))
        parse_time(header.started)
    except (UserError, TypeError, ValueError, RecursionError):
        return None
    return header


def _started(path: Path) -> datetime:
    """A damaged file counts by its age, so that `latest` never passes over it in silence."""
    if header := read_header(path):
        return parse_time(header.started)
    with contextlib.suppress(ValueError):
        return parse_time(attempts.stored(path, "started"))
    return datetime.fromtimestamp(path.lstat().st_mtime, timezone.utc)


def _header(record: Any, kind: object) -> Header:
    if kind != "run":
        raise ValueError("not the start of a torchrepro run")
    return decode(Header, migrations.run_header(migrations.readable(record, FORMAT)))
