"""One call, judged as each kind of subject. Each gives `right`, `wrong`, or why it is unchecked."""

import tempfile

import torch

from torchrepro.model.cells.modes import MODES
from torchrepro.worker.backend import kernels
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.cases.subject import Subject
from torchrepro.worker.fuzz import trials
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.noise import narrow_runs
from torchrepro.worker.judge.subjects import meeting
from torchrepro.worker.judge.subjects.step import StepSubject
from torchrepro.worker.ops import descriptions, judging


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
    variant = Subject(function, {}, Options(), MODES["cpu-onednn"], 0, None)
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
