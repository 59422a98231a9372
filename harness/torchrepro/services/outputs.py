"""Refusing an output path before the work starts, so that no file of the user's is lost."""

from __future__ import annotations

import tempfile
from pathlib import Path

from torchrepro.model.errors import UserError


def claim(path: Path, mark: str, what: str) -> None:
    """`path` must be writable, and new, empty, or an earlier `what`, which starts with `mark`."""
    try:
        if path.exists():
            if not path.is_file():
                raise UserError(f"{path}: is not a file; name another")
            with path.open(errors="replace") as file:
                if file.read(len(mark)) not in ("", mark):
                    raise UserError(f"{path}: exists and is no earlier {what}; name another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None
