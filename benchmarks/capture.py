"""How much capture slows a training step, as a ratio to the same step in the same process.

python benchmarks/capture.py [MODEL...] [--device cuda] [--batch N] [--rounds N]
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import capture_models
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "harness"))

import torchrepro


def seconds(step: Callable[[], None], device: str) -> float:
    start = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(name: str, device: str, batch: int, rounds: int) -> tuple[float, float, float]:
    """A plain step's time, and the ratios of a capture's first step and of its second."""
    step = capture_models.training_step(name, device, batch)
    seconds(step, device)
    plain, first, later = [], [], []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        for _ in range(rounds):
            before = seconds(step, device)
            with torchrepro.capture(Path(folder, "case_model.py")):
                captured = seconds(step, device), seconds(step, device)
            plain.append((before + seconds(step, device)) / 2)
            first.append(captured[0] / plain[-1])
            later.append(captured[1] / plain[-1])
    return statistics.median(plain), statistics.median(first), statistics.median(later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=capture_models.NAMES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, help="default: 2 on a CPU, 64 on a GPU")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    batch = given.batch or (2 if given.device == "cpu" else 64)
    print(f"torch {torch.__version__} on {given.device}, batch {batch}")
    for name in given.models:
        if name == "whisper" and not importlib.util.find_spec("transformers"):
            print(f"{name:10} needs transformers")
            continue
        plain, first, later = measure(name, given.device, batch, given.rounds)
        print(f"{name:10} {plain * 1e3:6.0f} ms   first step {first:.2f}x   second {later:.2f}x")


if __name__ == "__main__":
    main()
