"""Measures the judge: false alarms on healthy steps, and the faults that it finds in them.

    python benchmarks/judge.py [--device cuda] [--seeds 3] [-k WORD] [-n WORKERS]

A step runs in each precision on each seed. It then runs with one operator's result spoilt, in five
ways that are dealt out over the seeds. A fault's size is its change to an output over that output's
healthy error, both as root mean squares. The scaling is aimed at a size of just over 5.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import math
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "harness"))
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import judge_steps
import torch

import spoiling
from judging_support import Silent
from torchrepro.model.cells.modes import MODES
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags, kernels
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.compare import magnitudes, precision, verdict
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.references.reference_make import ReferenceMake
from torchrepro.worker.judge.subjects.step import StepSubject
from torchrepro.worker.tensors.trees import tensors_in

CHANGES = {
    "row zeroed": spoiling.row_zeroed,
    "one element": spoiling.one_element,
    "transposed": spoiling.transposed,
    "stale": spoiling.stale,
}
FAULTS = ("scaled", *CHANGES)
TARGET = 5


class Spoiler(DispatchMode):
    """Counts the operators that compute something, and spoils the result of one."""

    def __init__(self, fault=None, place=None, amount=0.0):
        super().__init__()
        self.fault, self.place, self.amount = fault, place, amount
        self.count, self.name = 0, None

    def handle(self, call):
        result = call.run()
        found = [*tensors_in(result), *call.written]
        if call.kind in (Kind.CONSTANT, Kind.CAST) or not found or not found[0].is_floating_point():
            return result
        if found[0].numel() > 1:
            if self.count == self.place:
                self.name = call.name
                change = CHANGES.get(self.fault) or spoiling.scaled(1 + self.amount)
                found[0].copy_(change(found[0]))
            self.count += 1
        return result


class Trial:
    """One step in one precision on one seed."""

    def __init__(self, name, kind, device, seed):
        self.step, self.spoil = judge_steps.steps()[name], None
        self.dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
        mode = MODES["cpu-onednn" if device == "cpu" else "cuda-cudnn-default"]
        flags.apply(mode)
        if device == "cuda":
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
        self.subject = LoadedCase(self.case, {}, Options(threads=1), mode, seed, None)

    def case(self, make):
        step = self.step(make, self.dtype)
        if isinstance(make, ReferenceMake) or self.spoil is None:
            return step

        def spoilt_step():
            with Spoiler(*self.spoil) as self.spoiler:
                return step()

        return spoilt_step

    def run(self, spoil=None):
        self.spoil, self.make = spoil, self.subject.make()
        step = self.subject.set_up(self.make)
        with kernels.observe() as self.observed:
            return outputs.snapshot(step())

    def check(self, got, stem):
        check = StepSubject(Silent(), self.subject, self.make, self.observed)
        return check, check.run(LaterCalls(got), stem)


def size_of(got, healthy, findings):
    sizes = [0.0]
    for each in findings:
        right, own = each.comparison.right, healthy[each.name]
        rounding = FORMATS[precision.of_dtype(own.dtype)].roundoff / 3 * magnitudes.rms(right)
        error = max(magnitudes.rms(own.values - right), rounding)
        change = got[each.name].values.double() - own.values
        if not each.unchecked and error:
            sizes.append(magnitudes.rms(change) / error if change.isfinite().all() else math.inf)
    return max(sizes)


def smallest_scaling(finding):
    """The least error of scale that this output's allowance refuses, to a factor of 1.2."""
    comparison, amount = finding.comparison, 1e-8
    while amount < 1:
        got = (comparison.got.double() * (1 + amount)).to(comparison.got.dtype)
        if not verdict.admits(verdict.Comparison(got, comparison.right, comparison.allowance)):
            break
        amount *= 1.2
    return amount


def take_one_core():
    """The reference would otherwise start threads that the workers' cores have no room for."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[multiprocessing.current_process()._identity[0] % len(cores)]])
    torch.set_num_threads(1)


def measure(job):
    name, kind, device, seed, faults = job
    warnings.simplefilter("ignore")
    row = {"step": name, "precision": kind, "seed": seed, "faults": []}
    trial, start = Trial(name, kind, device, seed), time.perf_counter()
    try:
        healthy = trial.run()
    except RuntimeError as error:
        return {**row, "refused": str(error)[:200]}
    with tempfile.TemporaryDirectory() as folder:
        check, findings = trial.check(healthy, f"{folder}/right")
        row["seconds"] = time.perf_counter() - start
        row["outputs"] = len(findings)
        row["shadowed"] = check.right.is_shadowed
        row["unchecked"] = {each.name: each.unchecked.words for each in findings if each.unchecked}
        row["alarms"] = {e.name: str(e.verdict) for e in findings if e.verdict.fault}
        row["used"] = max(each.verdict.used for each in findings)
        if not findings[0].unchecked:
            row["smallest"] = smallest_scaling(findings[0])
        if not faults or row["alarms"]:
            return row
        unspoilt = trial.run(())
        count, places = trial.spoiler.count, random.Random(f"{name} {seed}")
        for fault in faults if count else ():
            place, amount = places.randrange(count), 64 * FORMATS[kind].roundoff
            with contextlib.suppress(RuntimeError):  # The spoilt values broke a later operator.
                got = trial.run((fault, place, amount))
                if fault == "scaled" and 0 < (size := size_of(got, unspoilt, findings)) < math.inf:
                    got = trial.run((fault, place, min(amount * 1.2 * TARGET / size, 1)))
                size = size_of(got, unspoilt, findings)
                if size >= TARGET:
                    operator = trial.spoiler.name
                    found = (
                        trial.check(got, f"{folder}/right")[1] if check.right.has_choices else None
                    )
                    caught = any(e.verdict.fault for e in found or check.judge(got).values())
                    row["faults"].append([fault, operator, size, caught])
    return row


def report(rows):
    for row in rows:
        if row.get("alarms"):
            print("false alarm:", row["step"], row["precision"], row["seed"], row["alarms"])
    for kind in dict.fromkeys(row["precision"] for row in rows):
        ran = [row for row in rows if row["precision"] == kind and "refused" not in row]
        count = sum(row["outputs"] for row in ran)
        checked = 1 - sum(len(row["unchecked"]) for row in ran) / count
        smallest = statistics.quantiles([row["smallest"] for row in ran if "smallest" in row], n=10)
        print(
            f"{kind}: {len({row['step'] for row in ran})} steps, {len(ran)} runs, "
            f"{sum(bool(row['alarms']) for row in ran)} false alarms; {checked:.1%} of {count} "
            f"outputs checked; smallest scaling seen {smallest[4]:.1g} at the median, "
            f"{smallest[8]:.1g} in 9 of 10"
        )
        faults = [each for row in ran for each in row["faults"]]
        caught = collections.Counter(fault for fault, _, _, is_caught in faults if is_caught)
        total = collections.Counter(fault for fault, *_ in faults)
        missed = [size for _, _, size, is_caught in faults if not is_caught]
        print("  caught:", ", ".join(f"{f} {caught[f]}/{total[f]}" for f in FAULTS if total[f]))
        if missed:
            print(f"  missed: median size {statistics.median(missed):.0f}, most {max(missed):.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--rows", type=Path, help="also write each run's figures, as JSON lines")
    parser.add_argument("-k", default="", help="only steps whose names hold this")
    parser.add_argument("-n", type=int, default=multiprocessing.cpu_count())
    given = parser.parse_args()
    kinds = ["float32", "bfloat16", *(["tf32"] if given.device == "cuda" else [])]
    jobs = [
        (name, kind, given.device, seed, () if given.no_faults else FAULTS[seed :: given.seeds])
        for seed in range(given.seeds)
        for name in reversed(judge_steps.steps())
        for kind in kinds
        if given.k in name
    ]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    rows = []
    with (
        multiprocessing.get_context("spawn").Pool(given.n, take_one_core) as pool,
        contextlib.ExitStack() as held,
    ):
        file = given.rows and held.enter_context(given.rows.open("w"))
        for row in pool.imap_unordered(measure, jobs):
            rows.append(row)
            if file:
                print(json.dumps(row), file=file, flush=True)
    report(rows)


if __name__ == "__main__":
    main()
