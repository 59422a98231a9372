"""The time that a step's kernels take on the GPU, which barely feels the host or its neighbours."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchrepro.shared.messages.progress import KEPT_KERNELS, LONG_STEP_S
from torchrepro.worker.backend import card, kernels

_FULL_BUDGET_S, _BRIEF_BUDGET_S = 0.3, 0.06
_TRIES = 3
_OPERATOR_BUDGET = 20_000
_MOST_OPERATORS = 200_000
# The profiler drops a kernel that seems to lie outside its window, and the GPU's clock is only
# roughly the host's. A second try leaves more room.
_MARGINS_S = (0.002, 0.05)
_CUDA = torch._C._autograd.DeviceType.CUDA
_LONGEST_NAME = 160
# The host's memory and its bus set the pace of these.
_HOST_COPY = re.compile(r"Memcpy (HtoD|DtoH|HtoH)")
_WORDY = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|c10|native|std)::")

_SHORT_KERNELS_S = 1e-4
"""Below this a step's kernels vary by some percent on an idle card too."""

Turn = contextlib.AbstractContextManager[None]
"""Holds the card while a step's calls are profiled. Reading the profile needs no turn."""


class Launch(NamedTuple):
    name: str
    seconds: float


class DeviceTime(NamedTuple):
    samples: list[float]
    """The sum of the kernels, for each call."""
    longest: dict[str, float]
    """The median time for a call of each of the few longest kernels."""
    was_calm: bool = True
    """Whether the card was idle before and after. A busy neighbour slows every call alike."""

    @property
    def is_steady(self) -> bool:
        """A neighbour's kernel that cuts in only adds time, and seldom to every call."""
        return statistics.median(self.samples) <= 1.01 * min(self.samples) + 1e-6


@functools.cache
def prepare() -> bool:
    """Start CUPTI, once for each process, and say whether it can trace kernels.

    It stays attached, which can slow launches (pytorch/pytorch#144455). So it is started before
    any wall sample, and a process's first cell is timed as its later ones are.
    """
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return False
    step = functools.partial(torch.ones, 1, device="cuda")
    return any(_launches(step, 1, margin, contextlib.nullcontext()) for margin in _MARGINS_S)


def measure(
    step: Callable[[], object], step_s: float, operators: int, turns: card.Turns, in_full: bool
) -> DeviceTime | None:
    """None if the profiler gives nothing, or not the same kernels for each call."""
    calls = calls_for(step_s, operators, in_full=in_full)
    if not calls or not prepare():
        return None
    takes: list[DeviceTime] = []
    margins = list(_MARGINS_S)
    while margins and needs_another(takes, step_s):
        if take := by_call(_launches(step, calls, margins[0], turns.next()), calls):
            takes.append(take._replace(was_calm=turns.was_calm))
        else:
            del margins[0]
    return min(takes, key=lambda each: statistics.median(each.samples), default=None)


def needs_another(takes: list[DeviceTime], step_s: float) -> bool:
    """A single call cannot show that a neighbour cut in, so it is profiled twice."""
    if not takes or len(takes) >= _TRIES:
        return not takes
    if step_s > LONG_STEP_S:
        return False
    if min(takes[0].samples) < _SHORT_KERNELS_S:
        return len(takes) == 1 and not takes[0].is_steady
    is_sound = any(each.is_steady and each.was_calm for each in takes)
    return not is_sound or sum(len(each.samples) for each in takes) == 1


def calls_for(step_s: float, operators: int, *, in_full: bool) -> int:
    """How many calls to profile. Reading a profile takes longer the more operators it holds."""
    if operators > _MOST_OPERATORS:
        return 0
    seconds = _FULL_BUDGET_S if in_full else _BRIEF_BUDGET_S
    fits = (n for n in (5, 3) if n * step_s <= seconds and n * operators <= _OPERATOR_BUDGET)
    return next(fits, 1)


def by_call(launches: Iterable[Launch], calls: int) -> DeviceTime | None:
    """Deal each kernel's launches, which are in order, evenly among the calls.

    If they do not divide, the profiler has lost some or the calls differ, and no sum is the step's.
    """
    by_name = defaultdict(list)
    for name, seconds in launches:
        if not _HOST_COPY.match(name):
            by_name[name].append(seconds)
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * calls)
    for name, durations in by_name.items():
        each, rest = divmod(len(durations), calls)
        if rest:
            return None
        for call in range(calls):
            times[_short(name)][call] += sum(durations[call * each : (call + 1) * each])
    samples = [sum(each[call] for each in times.values()) for call in range(calls)]
    if min(samples) <= 0:
        return None
    medians = {name: statistics.median(each) for name, each in times.items()}
    longest = sorted(medians, key=medians.__getitem__, reverse=True)[:KEPT_KERNELS]
    return DeviceTime(samples, {name: medians[name] for name in longest})


def _short(name: str) -> str:
    """Template arguments stay, since they alone tell one elementwise kernel from another."""
    return re.sub(r"(?<=[\w>])\([^()]*\)$", "", _WORDY.sub("", name))[:_LONGEST_NAME]


def _launches(step: Callable[[], object], calls: int, margin_s: float, turn: Turn) -> list[Launch]:
    """The step's own errors are raised. One of the profiler's only leaves the list empty."""
    # `use_device` came before CUDA could be named by it, so `use_cuda` is given while it exists.
    is_old = "use_cuda" in inspect.signature(kernels.RawProfile.__init__).parameters
    device: dict[str, Any] = {"use_cuda": True} if is_old else {"use_device": "cuda"}
    torch.cuda.synchronize()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A cell's warnings are the stack's, not the harness's.
            profile: Any = kernels.RawProfile(use_cpu=False, use_kineto=True, **device)
            profile.__enter__()
    except RuntimeError:
        return []
    try:
        time.sleep(margin_s)
        with turn:
            for _ in range(calls):
                step()
                torch.cuda.synchronize()
        time.sleep(margin_s)
    finally:
        events = kernels.finish(profile)
    on_gpu = sorted(filter(_is_kernel, events), key=kernels.span)
    return [Launch(each.name(), _seconds(each)) for each in on_gpu]


def _is_kernel(event: Any) -> bool:
    """The GPU's timeline also repeats each `record_function`, over the kernels inside it."""
    if event.device_type() != _CUDA:
        return False
    return not (hasattr(event, "is_user_annotation") and event.is_user_annotation())


def _seconds(event: Any) -> float:
    return float(
        event.duration_ns() / 1e9 if hasattr(event, "duration_ns") else event.duration_us() / 1e6
    )
