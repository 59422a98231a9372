"""Reading and writing files. All bytes that users hand in become text here."""

import contextlib
import gzip
import json
import re
import secrets
import shutil
import sys
import tempfile
import tokenize
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrepro.model import text
from torchrepro.model.errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_TOML_BYTES = 4 << 20


@contextlib.contextmanager
def explained(path: Path, complaint: str) -> Iterator[None]:
    """The system's refusal becomes one message, which names the path and the cause."""
    try:
        yield
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"{path}: {complaint}: {cause}") from None


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with any kind of line ending."""
    content = data.decode(json.detect_encoding(data), errors)
    return content.replace("\r\n", "\n").replace("\r", "\n")


def read_start(path: Path, count: int) -> bytes:
    """A file whose name ends in `.gz` is unpacked, but never further than is asked."""
    with explained(path, "cannot be read"):
        try:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                return file.read(count)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path}: cannot be unpacked: {error}") from None


def read_text(path: Path, most_bytes: int) -> str:
    data = read_start(path, most_bytes + 1)
    if len(data) > most_bytes:
        raise UserError(f"{path}: larger than the limit of {text.size(most_bytes)}")
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def read_source(path: Path) -> str:
    """A Python file, as Python itself decodes it."""
    try:
        with explained(path, "cannot be read"), tokenize.open(path) as file:
            return file.read()
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"{path}: cannot be read as Python: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, MOST_TOML_BYTES), path)


def parse_toml(content: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(content)
    except ValueError as error:
        pasted = re.search("[\u00a0\u201c\u201d]", content)  # They look like a space and quotes.
        hint = f"; look for a {unicodedata.name(pasted[0]).lower()}" if pasted else ""
        raise UserError(f"{path}: not valid TOML: {error}{hint}") from None
    except RecursionError:
        raise UserError(f"{path}: not valid TOML: nested too deeply") from None


def replace_text(path: Path, content: str) -> None:
    """All or nothing: a full disk or a kill leaves the old file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        partial.write_text(content, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def try_writing(folder: Path) -> None:
    """Raises `OSError` now, so that long work does not end in a failure to write."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"\n")


def claim(path: Path, mark: str, what: str) -> None:
    """An output must be writable, and new, empty, or an earlier `what`, starting with `mark`."""
    with explained(path, "cannot be written"):
        if path.exists():
            if not path.is_file():
                raise UserError(f"{path}: is not a file; name another")
            with path.open("rb") as file:
                if file.read(len(mark)) not in (b"", mark.encode()):
                    raise UserError(f"{path}: exists and is no earlier {what}; name another file")
        try_writing(path.parent)
