"""How well timings tell a change from noise, each with its baseline from the same run.

python benchmarks/timing.py slowdown [--mode cuda] [--trials 10]
python benchmarks/timing.py repeat [-n auto] [-k EXPR] [--sample 40] [--like RUN]
"""

from __future__ import annotations

import argparse
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "harness"))
os.environ["PYTHONPATH"] = os.pathsep.join([sys.path[0], os.environ.get("PYTHONPATH", "")])

from torchrepro.model.cells import modes
from torchrepro.model.cells.records import Cell, Run
from torchrepro.model.changes.time_changes import Clock
from torchrepro.model.running import run_options
from torchrepro.model.summaries.comparison import ChangeKind, compare
from torchrepro.services.execution import pairs
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.services.history import store
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.protocol import Timing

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
QUICK_S = 3.0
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


def repeat(arguments: argparse.Namespace) -> None:
    """The bundled CUDA cells among busy neighbours, against a sample of them in a serial run."""
    words = [f"-n={arguments.n}", *run_options.words("-k", arguments.k)]
    if arguments.like:
        earlier = store.find_run(arguments.like, Path("results")).cells
        quick = [each for each in earlier if (each.duration_s or 0) < QUICK_S]
        words += sample(long_ones(timings_of(quick)), arguments.sample)
    else:
        words.append("--mode=cuda")
    parallel = timings(*words)
    long = long_ones(parallel)
    lacking = sum(each.device_s is None for each in parallel.values())
    print(f"{len(parallel)} cells were timed, {lacking} without kernel times", flush=True)
    if not long:
        sys.exit("no step's kernels took over 100 us; this measure needs a GPU")
    serial = timings(*sample(long, arguments.sample))
    for clock in Clock:
        times = {
            name: (clock.median(parallel[name]), clock.median(each))
            for name, each in serial.items()
            if name in parallel
        }
        ratios = {name: a / b for name, (a, b) in times.items() if a and b}
        far = {name: ratio for name, ratio in ratios.items() if abs(ratio - 1) > 0.02}
        print(
            f"{clock.words}: {1 - len(far) / len(ratios):.0%} of {len(ratios)} are within 2% of "
            f"a serial run's; the median ratio is {statistics.median(ratios.values()):.3f}"
        )
        for name, ratio in far.items() if clock is Clock.KERNELS else ():
            same = parallel[name].kernels_s.keys() == serial[name].kernels_s.keys()
            print(f"  {name}: {ratio:.3f}" + ("" if same else ", with other kernels"))


def timings(*words: str) -> dict[str, Timing]:
    name = os.environ["TORCHREPRO_RUN_ID"] = str(time.time_ns())
    torchrepro("run", *words)
    return timings_of(store.find_run(name, Path("results")).cells)


def long_ones(timed: dict[str, Timing]) -> list[str]:
    return sorted(label for label, each in timed.items() if (each.device_s or 0) > 1e-4)


def sample(labels: list[str], count: int) -> list[str]:
    return random.Random(0).sample(labels, min(len(labels), count))


def timings_of(cells: Iterable[Cell]) -> dict[str, Timing]:
    return {each.label: each.timing for each in cells if each.timing and not each.outcome.failed}


def main() -> None:
    measures = {each.__name__: each for each in (slowdown, repeat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("--mode", choices=list(SIZES), default="cpu", help="for slowdown")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--patience", type=float, help="as for `torchrepro compare`")
    parser.add_argument("-n", default="auto")
    parser.add_argument("-k", help="only these cells of the bundled suite")
    parser.add_argument("--sample", type=int, default=40, help="cells that `repeat` runs serially")
    parser.add_argument(
        "--like", type=os.path.abspath, help="`repeat` runs only a sample of its quick cells"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        measures[arguments.measure](arguments)


if __name__ == "__main__":
    main()
