"""What the harness is measured against: the same cells with no verdict and no record.

`python baselines.py CELLS.json N` is the floor: N bare forks at a time, each running one step.
Under pytest, with BASELINE_CELLS set, it is a plain suite with no isolation.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from torchrepro.shared.messages.stacks import Mode
from torchrepro.worker.backend import flags, timing
from torchrepro.worker.cases import loading
from torchrepro.worker.cases.make import Make
from torchrepro.worker.process import server


def run_step(cell: dict[str, Any]) -> None:
    spec = loading.load(cell["path"])[cell["case"]]
    arguments, options = spec.variants[cell["variant"]]
    mode = Mode(**cell["mode"])
    flags.apply(mode, options.attention)
    torch.set_num_threads(options.threads)
    spec.function(Make(mode.name, mode.device), **arguments)()
    timing.synchronize(mode.device)


def pytest_generate_tests(metafunc: Any) -> None:
    metafunc.parametrize("cell", json.loads(Path(os.environ["BASELINE_CELLS"]).read_text()))


def test_step(cell: dict[str, Any]) -> None:
    run_step(cell)


def floor(cells: list[dict[str, Any]], workers: int) -> None:
    server.preload()
    statuses = []
    for started, cell in enumerate(cells):
        if started >= workers:
            statuses.append(os.wait()[1])
        if os.fork() == 0:
            try:
                run_step(cell)
                os._exit(0)
            finally:
                os._exit(1)
    statuses += [os.wait()[1] for _ in range(min(workers, len(cells)))]
    print(f"{statuses.count(0)} steps ran, {len(cells) - statuses.count(0)} raised or crashed")


if __name__ == "__main__":
    floor(json.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2]))
