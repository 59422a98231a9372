"""What bisecting a command costs, as a ratio to a shell loop over the same interpreters.

python benchmarks/bisect_cost.py [--versions N...] [--rounds N]

Each interpreter is this one behind a script that sets its place, and the last place fails.
"""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT = 2.0
HARNESS = Path(__file__).resolve().parent.parent / "harness"
CHECK = "assert torch.ones(2).sum() == 2 and not os.environ['FAILS']"
PROGRAMS = {
    "train.py": f"import os, torch\n{CHECK}\n",
    "-m pytest test_it.py": f"import os, torch\ndef test_it():\n    {CHECK}\n",
}


def cost(words: list[str], folder: Path, status: int) -> tuple[float, float]:
    """Wall and CPU seconds."""
    variables = {**os.environ, "PYTHONPATH": str(HARNESS), "TORCHREPRO_CACHE": str(folder / "c")}
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != status:
        sys.exit(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(command: str, versions: int, rounds: int, folder: Path) -> list[float]:
    """The loop's CPU seconds, and the ratios in wall time and in CPU time."""
    (folder / command.split()[-1]).write_text(PROGRAMS[command])
    pythons = [f"./v{place}" for place in range(versions)]
    for name in pythons:
        fails = "yes" if name == pythons[-1] else ""
        (folder / name).write_text(f'#!/bin/sh\nFAILS={fails} exec "{sys.executable}" "$@"\n')
        (folder / name).chmod(0o755)
    loop = ["sh", "-c", f"for python in {' '.join(pythons)}; do $python {command}; done"]
    stacks = [f"--python={name}" for name in pythons]
    bisect = [sys.executable, "-m", "torchrepro", "bisect", *stacks, "--", *command.split()]
    rows = []
    for _ in range(rounds):
        plain, searched = cost(loop, folder, 1), cost(bisect, folder, 0)
        rows.append((plain[1], searched[0] / plain[0], searched[1] / plain[1]))
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, nargs="+", default=[2, 3, 8])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    worst = 0.0
    for command in PROGRAMS:
        for versions in given.versions:
            with tempfile.TemporaryDirectory() as folder:
                loop, wall, cpu = measure(command, versions, given.rounds, Path(folder))
            figures = f"loop {loop:4.1f} s of CPU   wall {wall:.2f}x   CPU {cpu:.2f}x"
            print(f"{command:21} {versions:2} versions   {figures}", flush=True)
            worst = max(worst, cpu)
    print(f"worst {worst:.2f}x, limit {LIMIT}x")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
