"""One call, judged as each kind of subject. Each gives `right`, `wrong`, or why it is unchecked."""

import contextlib
import tempfile

import torch
from torch.nn import functional as F

import spoiling
from torchrepro.model.cells.modes import MODES
from torchrepro.worker.backend import kernels
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.fuzz import trials
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.noise import narrow_runs
from torchrepro.worker.judge.subjects import meeting
from torchrepro.worker.judge.subjects.step import StepSubject
from torchrepro.worker.ops import descriptions, judging

CALLS = {
    "exp": (torch.exp, [(32, 64)]),
    "tanh": (torch.tanh, [(32, 64)]),
    "gelu": (F.gelu, [(32, 64)]),
    "mm": (torch.mm, [(32, 48), (48, 64)]),
    "_softmax": (torch.softmax, [(4, 1024), 1]),
    "cumsum": (torch.cumsum, [(32, 64), 1]),
    "sum.dim_IntList": (torch.sum, [(16, 32, 16), 1]),
    "native_layer_norm": (F.layer_norm, [(32, 64), [64]]),
    "avg_pool2d": (F.avg_pool2d, [(2, 4, 16, 16), 2]),
    "convolution": (F.conv1d, [(2, 4, 64), (8, 4, 3)]),
    "round": (torch.round, [(32, 64)]),
}
SUBJECTS = ("step", "operators", "composite", "graph", "trial")
"""Beside the point where two runs meet."""


class Silent:
    def send(self, message): ...

    def enter(self, *phase, **how): ...


def word(judgement):
    if judgement.unchecked:
        return judgement.reason.key
    return "right" if judgement.checked and not judgement.faults else judgement.outcome.value


def word_of_outputs(found):
    if any(each.verdict.fault for each in found):
        return "wrong"
    return next((each.unchecked.reason.key for each in found if each.unchecked), "right")


def of_case(function, calls=1):
    variant = LoadedCase(function, {}, Options(), MODES["cpu-onednn"], 0, None)
    make, threads = variant.make(), torch.get_num_threads()
    step = variant.set_up(make)
    later = LaterCalls(outputs.snapshot(step()))
    for number in range(2, calls + 1):
        later.see(step(), number)
    try:
        with tempfile.TemporaryDirectory() as folder:
            subject = StepSubject(Silent(), variant, make, kernels.Observed())
            return word_of_outputs(subject.run(later, f"{folder}/right"))
    finally:
        torch.set_num_threads(threads)


def as_step(function, args):
    def case(make):
        own = [make.tensor(e.clone(), e.dtype) if isinstance(e, torch.Tensor) else e for e in args]
        return lambda: {"y": function(*own)}

    return of_case(case)


class _Each(DispatchMode):
    def __init__(self, handle):
        super().__init__()
        self.handle = handle


def as_operators(function, args):
    words = []

    def judged(call):
        overload, given = call.operator.function, list(call.arguments.items())
        leading = [value for _, value in given[: call.positional]]
        pending = judging.before(overload, leading, dict(given[call.positional :]))
        result = call.run()
        words.extend([word(pending.judge(result))] if refusals.computes(overload) else [])
        return result

    with _Each(judged):
        function(*args)
    return next((each for each in words if each != "right"), words[0])


def as_composite(function, args):
    return word(judging.judge_whole(function, args, {}))


def as_graph(function, args, compiled=None):
    """As `check` judges what a compiler returned for a graph."""
    compiled = compiled or function
    return word(judging.judge_whole(lambda *a: compiled(*a), args, {}, reference=function))


def as_trial(function, args):
    values = descriptions.tensors_of(function, args, {})
    return word(trials.judge(descriptions.describe(function, args, {}), 0, values))


def on_the_old_stack(function, args):
    """Its result, and that of a control with simulated rounding."""
    with _Each(lambda call: narrow_runs.with_noise(call, 1.0)):
        again = function(*args)
    return function(*args), again


def as_meeting(function, args, old, again):
    new = function(*args)
    if not meeting.quick_verdict(new, old, "float64").verdict.fault:
        return "right"
    return word_of_outputs([meeting.measured_verdict("y", new, old, again, "float64")])


def verdicts(kernel, dtype, change=None, subjects=(*SUBJECTS, "meeting"), **how):
    """By subject, on a call of one of `CALLS` whose kernel has `change` made to its result."""
    function, given = CALLS[kernel]
    draw, dtype = torch.Generator().manual_seed(0), getattr(torch, dtype)
    args = [torch.randn(e, generator=draw).to(dtype) if type(e) is tuple else e for e in given]
    more = {"meeting": on_the_old_stack(function, args)}
    with contextlib.ExitStack() as undo:
        if change:
            how["when"] = lambda result, *_: result.dtype == dtype
            undo.enter_context(spoiling.spoilt(kernel, change, **how))
        return {e: globals()[f"as_{e}"](function, args, *more.get(e, ())) for e in subjects}
