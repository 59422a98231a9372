"""What the harness costs, each figure as a ratio to a baseline from the same run.

python benchmarks/harness.py MEASURE... [--mode M] [-k K]

The measures are cell, start, scale, suite, compiled, isolated, serial and compare.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "harness"))
os.environ["PYTHONPATH"] = os.pathsep.join([sys.path[0], os.environ.get("PYTHONPATH", "")])

from torchrepro.model.cells.modes import MODES  # noqa: E402
from torchrepro.model.cells.records import Cell, Run  # noqa: E402
from torchrepro.model.changes.time_changes import Clock  # noqa: E402
from torchrepro.model.running import run_options  # noqa: E402
from torchrepro.model.summaries import summary  # noqa: E402
from torchrepro.model.summaries.comparison import ChangeKind, compare  # noqa: E402
from torchrepro.services import catalog  # noqa: E402
from torchrepro.services.history import store  # noqa: E402
from torchrepro.shared.codec import encode  # noqa: E402

MODELS_IN_A_SAMPLE = 6
EMPTY = """
from torchrepro import case

@case(variants={f"v{n}": {} for n in range(%d)})
def empty(make):
    x = make.randn(1)
    return lambda: {"x": x}
"""
PLAIN = """
import pytest

@pytest.mark.parametrize("number", range(50))
def test_empty(number):
    pass
"""
CONVOLUTIONS = """
import os, torch
from torchrepro import case

@case(variants={f"c{n}": {"channels": n} for n in range(16, 64, 4)})
def convolution(make, channels):
    layer, x = make.module(torch.nn.Conv2d(channels, 32, 3)), make.randn(4, channels, 48, 48)
    calls = 5 if channels == 32 and os.path.exists("planted") else 4
    return lambda: {"y": [layer(x) for _ in range(calls)][0]}
"""
WAITS = """
import os, time
from torchrepro import case

@case(variants={f"c{n}": {"length": n} for n in range(16, 64, 4)}, threads=1)
def wait(make, length):
    x, slower = make.randn(1), 1.25 if length == 32 and os.path.exists("planted") else 1
    return lambda: (time.sleep(slower * length / 4000), {"x": x})[1]
"""


def python(*words: object) -> tuple[float, str]:
    """How long it takes, and its last line."""
    start = time.perf_counter()
    ended = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    return time.perf_counter() - start, ended.stdout.strip().rpartition("\n")[2]


def seconds(*words: object, repeat: int = 1) -> float:
    return min(python(*words)[0] for _ in range(repeat))


def harness(*words: object) -> tuple[float, Run]:
    # The run is named, since `latest` would be the one before if this one recorded nothing.
    name = os.environ["TORCHREPRO_RUN_ID"] = str(time.time_ns())
    took = seconds("-m", "torchrepro", "run", "--results=results", *words)
    return took, store.find_run(name, Path("results"))


def profile(run: Run) -> str:
    spent = Counter[str]()
    for each in run.cells:
        spent.update(each.phases_s)
    phases = ", ".join(f"{name} {s:.0f}" for name, s in spent.most_common())
    return f"{summary.tally(run.cells)}; seconds by phase: {phases}"


def selection(arguments: argparse.Namespace) -> list[str]:
    return [*run_options.words("--mode", arguments.mode), *run_options.words("-k", arguments.k)]


def cell(_: argparse.Namespace) -> None:
    times = []
    for count in (1, 201):
        Path("case_empty.py").write_text(EMPTY % count)
        times.append(harness(".", "--mode=cpu-native", "--no-timing")[0])
    each, fresh = (times[1] - times[0]) / 200, seconds("-c", "import torch", repeat=3)
    print(f"an empty cell: {each * 1e3:.0f} ms, 1/{fresh / each:.0f} of importing torch anew")


def start(_: argparse.Namespace) -> None:
    bare, helped = (seconds(*w, repeat=20) for w in (["-c", "pass"], ["-m", "torchrepro", "-h"]))
    print(f"--help: {helped * 1e3:.0f} ms, against {bare * 1e3:.0f} ms for python -c pass")
    Path("test_plain.py").write_text("def test_it(): pass")
    plain = ["-m", "pytest", "test_plain.py", "-p"]
    pairs = [
        [seconds(*plain, each) for each in ("torchrepro.plugin", "no:torchrepro.plugin")]
        for _ in range(20)
    ]
    with_it, without = map(min, zip(*pairs, strict=True))
    print(f"pytest with no cases: {with_it / without:.3f}x its time without the plugin")


def scale(_: argparse.Namespace) -> None:
    times = []
    for count in (500, 5000):
        folder = Path(f"cells{count}")
        folder.mkdir()
        for number in range(count // 50):
            source = (EMPTY % 50).replace("empty", f"empty{number}")
            (folder / f"case_{number}.py").write_text(source)
            (folder / f"test_{number}.py").write_text(PLAIN)
        took, peaks = watched("torchrepro", "run", folder, "--mode=cpu-native", "--no-timing")
        _took, plain = watched("pytest", "-p", "no:torchrepro.plugin", folder)
        times.append(took)
        print(f"{count} cells: {took:.0f} s; peak MiB {peaks}; as plain empty tests {plain}")
    print(f"ten times the cells: {times[1] / times[0]:.1f}x the time")


def watched(*words: object) -> tuple[float, dict[str, int]]:
    """A module's time with two workers, and the peak MiB of it and of any fork server."""
    began, peaks = time.perf_counter(), dict[str, int]()
    command = [sys.executable, "-m", *map(str, words), "-n2"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            servers = [each for each in process.children() if "server" in each.cmdline()]
            for name, each in zip(("controller", "server"), (process, *servers), strict=False):
                peaks[name] = max(peaks.get(name, 0), each.memory_info().rss >> 20)
        time.sleep(0.1)
    return time.perf_counter() - began, peaks


def compiled(arguments: argparse.Namespace) -> None:
    """The compiled cases' CPU cells, with an empty cache and then with a full one."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("cache")
    words = ["--mode=cpu", "-m=compile", "--no-timing", *run_options.words("-k", arguments.k)]
    (cold_s, cold), (warm_s, warm) = harness(*words), harness(*words)
    script = seconds("-c", "import torch; torch.compile(torch.sin)(torch.ones(8))", repeat=2)
    for name, took, run in (("cold", cold_s, cold), ("warm", warm_s, warm)):
        times = [each.duration_s or 0 for each in run.cells if each.outcome.ran]
        median = statistics.median(times)
        print(
            f"{name} cache: {len(times)} cells in {took:.0f} s; the median is {median:.2f} s, "
            f"{median / script:.2f}x a warm script that compiles one sine"
        )
    verdicts = [{each.id: (each.outcome, each.signature) for each in r.cells} for r in (cold, warm)]
    moved = [each.label for each in verdicts[0] if verdicts[0][each] != verdicts[1][each]]
    print("cells whose verdict differed:", ", ".join(moved) or "none")


def suite(arguments: argparse.Namespace) -> None:
    workers = arguments.n
    words = [*selection(arguments), f"-n={workers}", "--no-timing", "--isolate"]
    ours, run = harness(*words)
    cells = [
        {
            "path": str(catalog.bundled()[each.case]),
            "case": each.case,
            "variant": each.variant,
            "mode": encode(MODES[each.mode]),
        }
        for each in run.cells
        if each.outcome.ran
    ]
    Path("cells.json").write_text(json.dumps(cells))
    os.environ["BASELINE_CELLS"] = "cells.json"
    baselines = ROOT / "benchmarks/baselines.py"
    plain = ["-m", "pytest", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider"]
    print(f"{len(cells)} cells at -n {workers}: {ours:.0f} s ({profile(run)})", flush=True)

    def against(name: str, took: float, ending: str) -> None:
        print(f"  {name}: {took:.0f} s, the harness {ours / took:.2f}x that ({ending})", flush=True)

    against("the floor", *python(baselines, "cells.json", workers))
    against("plain pytest", *python(*plain, "--tb=no", "-q", f"-n={workers}", baselines))
    took, fresh = harness(*words, "--fresh")
    against("a new interpreter each", took, profile(fresh))


def sample(run: Run, arguments: argparse.Namespace) -> list[Cell]:
    """Seeded. The models are few, so some of their cells are always drawn."""
    cells = sorted((each for each in run.cells if each.outcome.ran), key=lambda each: each.label)
    models = [each for each in cells if (each.file or "").startswith("models/")]
    others, draw = [each for each in cells if each not in models], random.Random(0)
    chosen = draw.sample(models, min(len(models), MODELS_IN_A_SAMPLE))
    return chosen + draw.sample(others, min(len(others), arguments.sample - len(chosen)))


def isolated(arguments: argparse.Namespace) -> None:
    """A sample of a default run's cells, again with a process each."""
    chosen = sample(store.find_run(arguments.against, Path("results")), arguments)
    words = ["--isolate", "--no-timing", f"-n={arguments.n}"]
    took, run = harness(*(each.label for each in chosen), *words)
    ours, theirs = (
        {each.label: (each.outcome.value, each.signature, each.checked) for each in cells}
        for cells in (chosen, run.cells)
    )
    moved = [label for label in ours if ours[label] != theirs.get(label)]
    print(f"--isolate, in {took:.0f} s: {len(moved)} of {len(ours)} cells differ")
    for label in moved:
        print(f"  {label}: {ours[label]}, but isolated {theirs.get(label)}")


def serial(arguments: argparse.Namespace) -> None:
    """The times of that sample's CUDA cells, again with no neighbour."""
    chosen = sample(store.find_run(arguments.against, Path("results")), arguments)
    ours = {each.label: each.timing for each in chosen if each.timing and each.timing.device_s}
    took, run = harness(*ours)
    pairs = {each.label: (ours[each.label], each.timing) for each in run.cells if each.timing}
    print(f"{len(pairs)} cells in a serial run of {took:.0f} s")
    for clock, least in itertools.product(Clock, (1e-4, 0)):
        ratios = {
            label: clock.median(busy) / clock.median(alone)
            for label, (busy, alone) in pairs.items()
            if (alone.device_s or 0) > least
        }
        far = {label: ratio for label, ratio in ratios.items() if abs(ratio - 1) > 0.02}
        print(
            f"{clock.words}, where kernels take over {least * 1e6:.0f} us: "
            f"{len(ratios) - len(far)} of {len(ratios)} are within 2%; "
            f"the median ratio is {statistics.median(ratios.values()):.3f}"
        )
        for label, ratio in far.items() if least and clock is Clock.KERNELS else ():
            print(f"  {label}: {ratio:.3f}")


def comparisons(arguments: argparse.Namespace) -> None:
    for name, source in (("convolutions", CONVOLUTIONS), ("steps of a set length", WAITS)):
        Path("case_timed.py").write_text(source)
        Path("planted").unlink(missing_ok=True)
        words = ["case_timed.py", *(selection(arguments) or ["--mode=cpu-onednn"])]
        runs = [harness(*words)[1] for _ in range(11)]
        Path("planted").touch()
        slower = [compare(old, harness(*words)[1]).of(ChangeKind.SLOWER) for old in runs[-5:]]
        found = sum(any(change.variant == "c32" for change in each) for each in slower)
        alarms = [compare(old, new).of(ChangeKind.SLOWER) for old, new in itertools.pairwise(runs)]
        spread = statistics.median(
            statistics.stdev(math.log(each.timing.median_s) for each in same)
            for same in zip(*(run.cells for run in runs), strict=True)
        )
        print(
            f"{name}: a median varies by {spread:.1%} from run to run",
            f"  no slowdown reported in {alarms.count([])} of 10 pairs of runs of one stack",
            f"  a planted 1.25x slowdown found in {found} of 5 runs",
            sep="\n",
            flush=True,
        )


def main() -> None:
    named = (cell, start, scale, suite, compiled, isolated, serial)
    measures = {"compare": comparisons, **{each.__name__: each for each in named}}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=list(measures))
    parser.add_argument("--mode", action="append", default=[])
    parser.add_argument("-k", help="only these cells of the bundled suite")
    parser.add_argument("-n", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--against", type=os.path.abspath, help="a run, for isolated and serial")
    parser.add_argument("--sample", type=int, default=200, help="how many of its cells they run")
    parser.add_argument("--keep", type=os.path.abspath, help="a folder for the runs' results")
    arguments = parser.parse_args()
    for name in arguments.measures:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            if arguments.keep:
                os.makedirs(arguments.keep, exist_ok=True)
                os.symlink(arguments.keep, "results")
            measures[name](arguments)


if __name__ == "__main__":
    main()
