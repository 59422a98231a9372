"""How well timings tell a change from noise, each with its baseline from the same run.

python benchmarks/timing.py [--mode cuda] [--trials 10]
"""

from __future__ import annotations

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "harness"))
os.environ["PYTHONPATH"] = os.pathsep.join([sys.path[0], os.environ.get("PYTHONPATH", "")])

from torchrepro.model.cells import modes
from torchrepro.model.cells.records import Run
from torchrepro.model.running import run_options
from torchrepro.model.summaries.comparison import ChangeKind, compare
from torchrepro.services.execution import pairs
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.services.history import store
from torchrepro.services.interpreter import Interpreter

CASE = """
import os, torch
from torchrepro import case

@case(variants={{"planted": {{"is_planted": True}}, "healthy": {{"is_planted": False}}}}{options})
def convolution(make, is_planted):
    layer, x = make.module(torch.nn.Conv2d({shape}[1], 32, 3)), make.randn(*{shape})
    calls = {calls} + (is_planted and os.environ["SIDE"] == "new")
    return lambda: {{"y": [layer(x) for _ in range(calls)][0]}}
"""
# The new stack makes one call more than these.
SIZES = {
    "cpu": {"calls": 4, "shape": (2, 32, 32, 32), "options": ""},
    "cuda": {"calls": 20, "shape": (16, 64, 56, 56), "options": ", reference=None"},
}
SIDES = ("old", "new")


def torchrepro(*words: object) -> str:
    command = [sys.executable, "-m", "torchrepro", *map(str, words)]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode not in (0, 1, 125) or not ended.stdout:
        sys.exit(ended.stderr)
    return ended.stdout


def slowdown(arguments: argparse.Namespace) -> None:
    """Two stacks that differ in one cell of two. Each trial has new fork servers."""
    mode, size = modes.TORCH_DEFAULTS[arguments.mode], SIZES[arguments.mode]
    path = Path("case_timed.py").resolve()
    path.write_text(CASE.format(**size))
    stacks = [Path(side).resolve() for side in SIDES]
    for stack in stacks:
        stack.write_text(f'#!/bin/sh\nSIDE={stack.name} exec "{sys.executable}" "$@"\n')
        stack.chmod(0o755)
    words = [*(f"--python={each}" for each in stacks), path, f"--mode={mode.name}", "--json"]
    words += run_options.words("--patience", arguments.patience)
    found = {"in turn": Counter[str](), "as two runs": Counter[str]()}
    for trial in range(1, arguments.trials + 1):
        os.environ["TORCHREPRO_SESSION"] = secrets.token_hex(8)  # Both ways use the same servers.
        old, new = (Runner(Interpreter(str(each), pairs.SHORT_SPINS)) for each in stacks)
        with old, new:
            runs = [timed_run(each, path, mode.name) for each in (old, new)]
            began = time.perf_counter()
            answer = json.loads(torchrepro("compare", *words))
            took = time.perf_counter() - began
        found["as two runs"].update(each.variant for each in compare(*runs).of(ChangeKind.SLOWER))
        found["in turn"].update(each["variant"] for each in answer["slower"])
        ratios = "; ".join(
            "{variant} {clock} {ratio:.3f} ({interval[0]:.3f} to {interval[1]:.3f}), "
            "{pairs} pairs, {verdict}".format(**each)
            for each in answer["ratios"]
        )
        print(f"{trial}: {took:.0f} s, load {os.getloadavg()[0]:.1f}: {ratios}", flush=True)
    for way, counts in found.items():
        print(
            f"{way}: a planted slowdown of {1 + 1 / size['calls']:.2f} was found in "
            f"{counts['planted']} of {arguments.trials}, and a false one in {counts['healthy']}"
        )


def timed_run(runner: Runner, path: Path, mode: str) -> Run:
    (case,) = runner.cases(path)
    cells = tuple(runner.run(Job(case, each, modes.MODES[mode])) for each in case.variants)
    return Run(store.new_header(runner.stack), cells, store.now())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=list(SIZES), default="cpu")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--patience", type=float, help="as for `torchrepro compare`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        slowdown(arguments)


if __name__ == "__main__":
    main()
