"""Running a plain script as a cell, with the mode's flags already set."""

from __future__ import annotations

import ast
import os
import re
import runpy
import sys
import time
import warnings
from typing import Any

import torch

from torchrepro.worker import failures, flags, loading, timing
from torchrepro.worker.cell import describe_warnings
from torchrepro.worker.channel import Channel

_WANTS_CUDA = re.compile(
    r"No CUDA GPUs are available|not compiled with CUDA|Found no NVIDIA driver"
    r"|no CUDA-capable device|CUDA driver version is insufficient|NVIDIA driver on your system"
    r"|cuda\.is_available\(\)|with 'CUDA' backend|from the 'CUDA' backend"
    r"|(CUDA|GPU) (is )?(not available|required)|(requires|needs) (an? )?(CUDA|GPU)",
    re.IGNORECASE,
)


def run(channel: Channel, task: dict[str, Any]) -> None:
    path, device = task["path"], task["mode"]["device"]
    flags.apply(task["mode"])
    torch.set_num_threads(task["threads"])
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
        if not tree.body:
            raise ValueError(f"{os.path.basename(path)} holds no code")
        channel.tell(checked=loading.has_assertion(tree))
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, SyntaxError):
            error.filename = path
        channel.tell(outcome="inconclusive", **failures.describe(error, path))
        return
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(path))
    channel.enter("step", device, alone=task["timed"])
    with warnings.catch_warnings(record=True) as caught:
        facts = _execute(path, device)
    if not task["timed"]:
        facts.pop("timing", None)
    if device == "cuda" and not torch.cuda.is_initialized():
        facts.update(checked=False, notes=["the script never used the GPU"])
    channel.tell(warnings=describe_warnings(caught), **facts)


def _execute(path: str, device: str) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        if torch.cuda.is_initialized():
            timing.synchronize(device)  # A fault in a kernel still running belongs to the script.
    except BaseException as error:
        facts = failures.describe(error, path)
        if device == "cpu" and _WANTS_CUDA.search(f"{facts['message']} {facts['location']}"):
            return {"outcome": "skip", "message": "the script insists on CUDA"}
        return {"outcome": failures.outcome_of(error, in_step=True), **facts}
    seconds = round(time.perf_counter() - start, 6)
    return {
        "outcome": "pass",
        "timing": {"median_s": seconds, "first_s": seconds, "samples_s": [seconds]},
    }
