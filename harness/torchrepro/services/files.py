"""Reading the files that users write, however their editor saved them."""

from __future__ import annotations

import codecs
import secrets
import shutil
import sys
from pathlib import Path
from typing import Any

from torchrepro.model import text
from torchrepro.model.errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_TOML_BYTES = 4 << 20


def read_text(path: Path, most_bytes: int, *, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with its byte-order mark, with any kind of line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > most_bytes:
        raise UserError(f"{path}: larger than the limit of {text.size(most_bytes)}")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        decoded = data.decode("utf-16" if wide else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return decoded.replace("\r\n", "\n").replace("\r", "\n")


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


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, MOST_TOML_BYTES), path)


def parse_toml(content: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(content)
    except ValueError as error:
        raise UserError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise UserError(f"{path}: not valid TOML: nested too deeply") from None
