"""Runs every sample of torch's own OpInfo table under `check`, forward and backward.

    python benchmarks/opinfo.py [--device cuda] [-k WORD]... [-n WORKERS] [--seconds S] [--resume]

Nobody here wrote these calls, so a finding is a false alarm or a fault of torch: confirm each in
plain torch. A sample is checked if each of its calls that has right values is. Each operator's
samples are dealt into rounds, so that a run which meets its time limit has covered every operator.
"""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import contextlib
import gc
import json
import multiprocessing
import os
import random
import sys
import threading
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "harness"))

import torch

from torchrepro.features.check import checking, report
from torchrepro.model.programs import checks, watched_runs
from torchrepro.services.programs import watching
from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.fuzz import harvest
from torchrepro.worker.process import block
from torchrepro.worker.tensors.trees import tensors_in

DTYPES = ("float32", "bfloat16")
ROUNDS = (slice(6), slice(6, 30), slice(30, 150), slice(150, None))
"""Of each operator's samples, shuffled."""
SAMPLE_S = 60
CHECKED, UNCHECKED, FAULTY = "checked", "unchecked", "faulty"
NOTHING, RAISES, DIED = "nothing to judge", "raises alone", "ended its process"

NO_VALUES = (Reason.EMPTY.value, Reason.DRAWN.value)
"""An empty call and a random draw have no right values."""


def operators():
    return {
        ".".join(filter(None, [each.name, each.variant_test_name])): each
        for each in harvest.databases()[0]
    }


def forward(info, sample):
    returned = info.op(sample.input, *sample.args, **sample.kwargs)
    results = tensors_in(returned)
    if any(each.requires_grad for each in results):  # It drops what has no defined gradient.
        return results, tensors_in(sample.output_process_fn_grad(returned))
    return results, []


def backward(ends, upstream):
    pairs = [(end, each) for end, each in zip(ends, upstream, strict=True) if end.requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))


def checked(run):
    """As `torchrepro.check(every_call=True)`, which would also write and run a finding's case."""
    settings = checking.CheckRequest(None, every_call=True).settings
    with watching.scratch_folder() as folder:
        with block.watched(str(folder), settings, watching.prepare(folder, settings, os.environ)):
            run()
        processes = watching.read(folder, checking.ENTRIES)
    return checks.gather("the sample", processes, watched_runs.ending(processes, 0))


def measure(info, sample):
    """It runs alone first, which gives the shapes of its upstream gradients."""
    given = tensors_in([sample.input, sample.args, sample.kwargs])
    try:
        results, ends = forward(info, sample)
        upstream = [torch.randn_like(e) if e.requires_grad else None for e in ends]
        backward(ends, upstream)
    except Exception as error:
        return {"outcome": RAISES, "reasons": [str(error)[:200]]}
    for each in given:
        each.grad = None
    found = checked(lambda: backward(forward(info, sample)[1], upstream))
    answer = report.for_json(found)
    left = (e for e in answer["coverage"]["unchecked"] if e["reason"] not in NO_VALUES)
    reasons = [f"{e['operator']}: {e['reason']}" for e in left]
    if faults := answer["findings"] + answer["harmless"]:
        return {"outcome": FAULTY, "findings": faults, "sample": sample.summary()}
    if found.trouble:
        return {"outcome": UNCHECKED, "reasons": [f"the watch: {found.trouble}"]}
    is_empty = any(each and not any(x.numel() for x in each) for each in (given[:1], results))
    if not (reasons or answer["coverage"]["checked"]) or (reasons and is_empty):
        return {"outcome": NOTHING}
    return {"outcome": UNCHECKED if reasons else CHECKED, "reasons": reasons}


def serve(pipe, device):
    """For each task, sends a sample's number before it runs, and then its result."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    table = operators()
    pipe.send([name for name, each in table.items() if each.supported_dtypes(device)])
    for name, dtype_name, turn, after in iter(pipe.recv, None):
        info, dtype, samples = table[name], getattr(torch, dtype_name), []
        learns = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        torch.manual_seed(0)
        if dtype in info.supported_dtypes(device):
            with contextlib.suppress(Exception):  # Some need a package that the stack lacks.
                samples.extend(info.sample_inputs(device, dtype, requires_grad=learns))
        gc.collect()
        gc.freeze()  # The watch looks through all other objects each time that it starts.
        numbers = random.Random(0).sample(range(len(samples)), len(samples))
        for number in sorted(numbers[ROUNDS[turn]]):
            if number > after:
                pipe.send(number)
                torch.manual_seed(number)
                try:
                    pipe.send(measure(info, samples[number]))
                except Exception as error:  # After a CUDA fault the process is of no use.
                    pipe.send({"outcome": DIED, "reasons": [f"under check: {error!r}"[:300]]})
                    return
        pipe.send(None)


class Worker:
    def __init__(self, device):
        self.device = device
        self.start()

    def start(self):
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=serve, args=(theirs, self.device))
        self.process.start()
        theirs.close()
        self.names = self.pipe.recv()

    def receive(self, deadline):
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(min(SAMPLE_S, max(deadline - time.monotonic(), 0))):
                return self.pipe.recv()
        return {"outcome": DIED, "reasons": [f"it crashed, or took over {SAMPLE_S} s"]}

    def run(self, task, deadline):
        """The results of a task's samples, or None if the time is up."""
        found, number = [], -1
        self.pipe.send((*task, number))
        while (message := self.receive(deadline)) is not None:
            if time.monotonic() > deadline:
                return None
            if isinstance(message, int):
                number = message
                continue
            is_stuck = bool(found) and found[-1]["number"] == number
            found.append({"number": number, **message})
            if message["outcome"] == DIED:
                self.process.kill()
                self.start()
                if is_stuck:  # It cannot even make its samples.
                    break
                self.pipe.send((*task, number))
        return found


def is_exhausted(task, done):
    """Whether an earlier round ran out of samples. Making them costs as much as checking them."""
    name, dtype, turn = task
    sizes = [len(range(each.stop)[each]) for each in ROUNDS[:turn]]
    return any(
        len(done.get((name, dtype, at), range(size))) < size for at, size in enumerate(sizes)
    )


def measure_all(arguments, done):
    """Adds to `done`, and returns how many tasks are left."""
    deadline, lock = time.monotonic() + arguments.seconds, threading.Lock()
    with concurrent.futures.ThreadPoolExecutor(arguments.n) as pool:
        workers = list(pool.map(Worker, [arguments.device] * arguments.n))
        names = [e for e in workers[0].names if any(word in e for word in arguments.k or [""])]
        every = [(name, e, turn) for turn in range(len(ROUNDS)) for name in names for e in DTYPES]
        tasks = iter([each for each in every if each not in done])

        def work(worker):
            for task in tasks:
                found = [] if is_exhausted(task, done) else worker.run(task, deadline)
                if found is None:
                    break
                with lock, arguments.out.open("a") as file:
                    done[task] = found
                    file.write(json.dumps({"task": task, "samples": found}) + "\n")

        try:
            list(pool.map(work, workers))
        finally:
            for each in workers:
                each.process.kill()
    return len(set(every) - done.keys())


def summarise(done):
    """Prints the figures, and returns the number of samples with a finding or a crash."""
    rows = [(*task[:2], each) for task, samples in done.items() for each in samples]
    for dtype in DTYPES:
        counts = collections.Counter(e["outcome"] for _, own, e in rows if own == dtype)
        judged = counts[CHECKED] + counts[FAULTY]
        share = judged / max(judged + counts[UNCHECKED] + counts[DIED], 1)
        print(f"{dtype}: {share:.2%} checked; {dict(counts.most_common())}")
    reasons, faults = collections.defaultdict(list), collections.defaultdict(list)
    for name, dtype, each in rows:
        if each["outcome"] == UNCHECKED:
            reasons[each["reasons"][0].partition(": ")[2][:90]].append(name)
        elif each["outcome"] in (FAULTY, DIED):
            faults[name, dtype].append(each)
    for reason, names in sorted(reasons.items(), key=lambda each: -len(each[1])):
        most = ", ".join(f"{k} {n}" for k, n in collections.Counter(names).most_common(6))
        print(f"{len(names):6} unchecked: {reason} ({most})")
    for (name, dtype), (first, *rest) in sorted(faults.items()):
        what = first.get("reasons") or [
            f"{e['operator']}: {e['symptom']}" for e in first["findings"]
        ]
        print(f"{name} {dtype}, sample {first['number']} and {len(rest)} more: {what[0]}")
    return sum(map(len, faults.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("-k", action="append", help="only operators with this in their name")
    parser.add_argument("-n", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--out", type=Path, default=Path("opinfo.jsonl"), help="every result")
    parser.add_argument("--resume", action="store_true", help="keep the results in --out")
    arguments = parser.parse_args()
    if not (arguments.resume and arguments.out.exists()):
        arguments.out.write_text("")
    lines = map(json.loads, arguments.out.read_text().splitlines())
    done = {tuple(each["task"]): each["samples"] for each in lines}
    left = measure_all(arguments, done)
    print(f"torch {torch.__version__} on {arguments.device}")
    faulty = summarise(done)
    if left:
        print(f"The time was up with {left} of {left + len(done)} tasks left: use --resume.")
    return 1 if faulty else 125 if left else 0


if __name__ == "__main__":
    sys.exit(main())
