"""Each operator's share of the time, and the sizes, dtypes and flags of a round's first call."""

from __future__ import annotations

import contextlib
import math
import random
from dataclasses import dataclass, replace
from typing import Callable

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.messages.fuzzing import Operators, OperatorsTask, RoundTask
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.fuzz import extremes, samples
from torchrepro.worker.fuzz.generators import GENERATORS, chains
from torchrepro.worker.fuzz.sampler import FLOATS, GRIDS, CallSampler, Unsuitable

_OF_SAMPLES, _OF_ELEMENTWISE = 0.7, 0.15
"""Elementwise operators leave their layouts to one shared loop."""
_BUDGETS = {3_000: 76, 40_000: 19, 9 * GRIDS[-1]: 5}
"""The most elements in a tensor, and how often each limit holds. Small calls are judged faster."""
_MOST_DRAWS = 200
_SHARE_OF_SAMPLES = 0.2
"""For an operator that has a generator too."""
_SURELY_SMALL = 5_000

Measure = Callable[[Call], int]
"""The number of elements that a call returns. It raises `Unsuitable` if torch refuses the call."""


def operators(task: OperatorsTask) -> Operators:
    known = {name: _weight_of_samples(name) for name in samples.names(task.folder)}
    if not task.samples_only:
        known.update({name: float(each.weight) for name, each in GENERATORS.items()})
    fitting = {each: [name for name in known if samples.fits(each, name)] for each in task.wanted}
    chosen = sorted({name for names in fitting.values() for name in names} if fitting else known)
    weights = {name: 1.0 if task.wanted else known[name] for name in chosen}
    compiled = dict(weights)
    # A compiler's faults lie between operators more than in them.
    for name in filter(compiled.__contains__, chains.NAMES):
        compiled[name] = sum(weights.values())
        if not task.wanted:  # In eager mode they would only repeat their operators' findings.
            del weights[name]
    unknown = tuple(wanted for wanted, names in fitting.items() if not names)
    return Operators(weights, compiled, tuple(sorted(known)), unknown)


def _weight_of_samples(name: str) -> float:
    return _OF_ELEMENTWISE if extremes.is_elementwise(name) else _OF_SAMPLES


@dataclass(frozen=True)
class Start:
    call: Call
    takes_out: bool = False
    is_guess: bool = False
    """Whether its indices may be out of range."""


def draw_start(task: RoundTask, rng: random.Random, measure: Measure) -> Start | None:
    mode = _mode(task.modes, rng)
    lines = samples.lines(task.folder, task.operator)
    generator = None if task.samples_only else GENERATORS.get(task.operator)
    budget = rng.choices(list(_BUDGETS), list(_BUDGETS.values()))[0]
    is_sampled = lines and (generator is None or rng.random() < _SHARE_OF_SAMPLES)
    for _ in range(_MOST_DRAWS):
        draw = CallSampler(rng, mode.device, budget)
        with contextlib.suppress(Unsuitable):
            if generator and not is_sampled:
                call = generator.draw(draw)
                start = Start(call, call.traits.takes_out)
            else:
                sample = samples.parse(rng.choice(lines))
                start = _near(sample, draw) if task.samples_only else _from(sample, draw, measure)
            return replace(start, call=_with_flags(_with_gradients(start.call, draw), mode, draw))
    return None


def _mode(modes: tuple[Mode, ...], rng: random.Random) -> Mode:
    """Torch's own defaults get the most time, and autotuning, which is slow, the least."""
    weights = [
        1 if e.benchmark else 6 if (e.cudnn if e.device == "cuda" else e.onednn) else 3
        for e in modes
    ]
    return rng.choices(modes, weights)[0]


def _from(sample: samples.Sample, draw: CallSampler, measure: Measure) -> Start:
    call = sample.call
    for _ in range(draw.one(0, 1, 1, 2, 3)):
        if axes := samples.draw_axes(call, draw):
            call = _grown(call, axes, draw, measure)
    is_guess = call is not sample.call
    dtypes = sample.dtypes.get(draw.device, FLOATS)
    if dtypes and (draw.chance(0.6) or call_changes.main_dtype(call) not in dtypes):
        call = call_changes.retyped(
            call, draw.one(*dtypes, *(each for each in FLOATS if each in dtypes))
        )
    if sample.in_place and draw.chance(0.2):
        call = replace(call, operator=sample.in_place, positional=max(call.positional, 1))
        tensors = {name: replace(e, requires_grad=False) for name, e in call.tensors.items()}
        return Start(
            call_changes.on(replace(call, tensors=tensors), draw.device), is_guess=is_guess
        )
    return Start(call_changes.on(call, draw.device), sample.takes_out, is_guess)


def _grown(call: Call, axes: call_changes.Axes, draw: CallSampler, measure: Measure) -> Call:
    """An output can grow much faster than the inputs, which two small trials show."""
    size = draw.size()
    grown = call_changes.resized(call, axes, size)
    most = max(draw.most_elements, *(each.count for each in call.tensors.values()))
    draw.require(all(each.count <= most for each in grown.tensors.values()))
    if (
        math.prod(max(each.count, 1) for each in grown.tensors.values()) * size > _SURELY_SMALL
        and size > 16
    ):
        few, more = (max(measure(call_changes.resized(call, axes, each)), 1) for each in (8, 16))
        draw.require(more * (size / 16) ** math.log2(more / few) <= 2 * most)
    return grown


def _near(sample: samples.Sample, draw: CallSampler) -> Start:
    """A model's own call with a small batch, and perhaps one more size or its dtype changed."""
    call = sample.call
    first = next(iter(call.tensors))
    shape = call.tensors[first].shape
    if len(shape) > 1 and (call.tensors[first].count > draw.most_elements or draw.chance()):
        alike = [
            name
            for name, each in call.tensors.items()
            if "weight" not in name and len(each.shape) > 1
        ]
        batch = {
            name: axes for name, axes in call_changes.at(call, 0, shape[0]).items() if name in alike
        }
        call = call_changes.resized(
            call, batch or {first: (0,)}, min(draw.one(1, 1, 2, 3), shape[0] + 1)
        )
    if draw.chance(0.6) and (axes := samples.draw_axes(call, draw)):
        size = call_changes.size_of(call, axes)
        call = call_changes.resized(
            call, axes, draw.one(max(size - 1, 1), size + 1, min(draw.size(), size))
        )
    if draw.chance(0.3):
        call = call_changes.retyped(call, draw.dtype)
    return Start(call_changes.on(call, draw.device), is_guess=True)


def _with_gradients(call: Call, draw: CallSampler) -> Call:
    """Of every tensor that can have one, of only one of them, or of none."""
    able = [name for name, each in call.tensors.items() if each.requires_grad]
    chosen = draw.one(able, able, able, able, [draw.one(*able)], [], []) if able else []
    tensors = {name: replace(e, requires_grad=name in chosen) for name, e in call.tensors.items()}
    return replace(call, tensors=tensors, order=int(bool(chosen)))


def _with_flags(call: Call, mode: Mode, draw: CallSampler) -> Call:
    flags = call.flags
    if mode.device == "cpu":
        flags = replace(flags, onednn=mode.onednn)
    else:
        names = ("cudnn", "benchmark", "deterministic", "tf32")
        flags = replace(flags, **{name: getattr(mode, name) for name in names})
        if not mode.cudnn and call.traits.family is Family.ATTENTION:  # It ignores `cudnn.enabled`.
            flags = replace(flags, attention_off=tuple(sorted({*flags.attention_off, "cudnn"})))
    may_autocast = not (call.reference or call.traits.support)
    if call_changes.main_dtype(call) == "float32" and draw.chance(0.12) and may_autocast:
        flags = replace(flags, autocast=draw.one("bfloat16", "float16"))
    if draw.chance(0.06):
        flags = replace(flags, deterministic_algorithms=True)
    return replace(call, flags=replace(flags, grad=True), compiled=mode.compiled)
