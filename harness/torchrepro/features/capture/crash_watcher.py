"""Writes the case file if a notebook's kernel dies inside `capture()`: its stdin then closes."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from torchrepro.features.capture import log_reader, session


def main(folder: str, out: str) -> None:
    if sys.stdin.buffer.read(1):
        return
    try:
        recording = log_reader.read(Path(folder), "the process died")
        print(session.finish(recording, Path(out), "a notebook", sync=True), file=sys.stderr)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
