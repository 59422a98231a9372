"""What tests share: a user's project folder, and records to feed the pure functions."""

import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import psutil

from torchrepro.model.cells.failures import stored_faults
from torchrepro.model.cells.records import Cell, Header, Run
from torchrepro.services.history import store
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

ROOT = Path(__file__).parent.parent
PLUGIN = "torchrepro.plugin"
SAMPLES = Path(__file__).parent / "samples"
STACK = Stack(torch="2.11.0+cu130", cudnn="9.19.0", gpu="NVIDIA H200", cpu="Xeon", cpu_isa="AVX2")
PREAMBLE = """\
import ctypes, os, signal, subprocess, sys, threading, time
import torch
from torch import nn
from torch.nn import functional as F
from torchrepro import Control, Make, Step, Tolerance, Variant, case
"""


def cell(case="conv", variant="reported", mode="cpu-native", outcome="pass", **rest):
    """Its faults are those that its signature names, unless they are given."""
    if Outcome(outcome) is Outcome.WRONG:
        rest.setdefault("faults", stored_faults(rest.get("signature") or ""))
    return Cell(case, variant, mode, Outcome(outcome), **rest)


def run(*cells, stack=STACK, id="run", started="2026-01-01T00:00:00Z", finished=True, **header):
    header.setdefault("judge", 1)
    return Run(Header(id, started, stack, **header), tuple(cells), started if finished else None)


def step_case(body, name="planted", options="", set_up=""):
    """The source of a case with `x`, whose step runs `body` in the cell and then returns `y`."""
    return "\n".join(
        [
            f"@case({options})",
            f"def {name}(make):",
            "    x = make.randn(8)",
            textwrap.indent(textwrap.dedent(set_up), " " * 4),
            "    def step():",
            "        y = x * 2",
            "        if not make.is_reference:",
            textwrap.indent(textwrap.dedent(body), " " * 12),
            '        return {"y": y}',
            "    return step\n",
        ]
    )


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Project:
    """A user's own repository, in which real commands run."""

    def __init__(self, path):
        self.path = path

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def case(self, source, name="case_mine.py"):
        return self.write(name, PREAMBLE + textwrap.dedent(source))

    def start(self, module, *words, env=None, stdin=subprocess.DEVNULL, **how):
        """A variable set to None in `env` is removed."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        if not entry_points(group="pytest11", name=PLUGIN):  # A checkout that is not installed.
            inherited["PYTEST_PLUGINS"] = PLUGIN
        variables = {**inherited, "COLUMNS": "200", **(env or {})}
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, words)],
            cwd=self.path,
            env={k: str(v) for k, v in variables.items() if v is not None},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **how,
        )

    def cli(self, *words, env=None):
        return self.finish(self.start("torchrepro", *words, env=env))

    def pytest(self, *words, env=None):
        return self.finish(self.start("pytest", *words, env=env))

    def finish(self, process):
        try:
            out, err = process.communicate(timeout=900)
        finally:
            process.kill()
        print(out, err, sep="\n")
        return Result(process.returncode, out, err)

    def runs(self, folder="results"):
        found = map(store.read_run, (self.path / folder).glob("*.jsonl"))
        return sorted(found, key=lambda each: each.header.started)

    def outcomes(self):
        """Of the newest run, by cell."""
        return {each.label: each.outcome.value for each in self.runs()[-1].cells}
