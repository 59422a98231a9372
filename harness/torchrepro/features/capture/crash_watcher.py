"""Writes the case file if a notebook's kernel dies inside `capture()`: its stdin then closes."""

import shutil
import sys
from pathlib import Path

from torchrepro.features.capture import reading, session
from torchrepro.shared.logs.capture_log import CaptureSettings


def main(folder: str, out: str) -> None:
    if sys.stdin.buffer.read(1):
        return
    try:
        recording = reading.read(Path(folder), CaptureSettings(), "the process died")
        print(session.finish(recording, Path(out), "a notebook", sync=True), file=sys.stderr)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
