"""Timing one cell on two stacks, with new pairs of processes until its ratio is known."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

from torchrepro.model.cells.records import Cell
from torchrepro.model.changes import paired_times
from torchrepro.model.changes.paired_times import LOOKS, PairedTimes, TimedPair
from torchrepro.services.execution import pairs
from torchrepro.services.execution.pairs import Pair, Side
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Phase

LONGEST_S = 60.0
"""After this long, a cell gets no more pairs than the fewest."""


def race(
    sides: Sequence[Side], judged: Sequence[Cell], cells: int, longest_s: float = LONGEST_S
) -> tuple[Sequence[Cell], PairedTimes | str]:
    """The two records with their timings, and the ratio or why there is none."""
    if not pairs.devices_for(sides):
        return judged, "no device holds both processes"
    deadline = time.monotonic() + longest_s

    def is_enough(taken: Sequence[TimedPair]) -> bool:
        is_late = len(taken) >= LOOKS[0] and time.monotonic() > deadline
        return is_late or (len(taken) in LOOKS and paired_times.weigh(taken, cells).is_settled)

    taken, failed = take_pairs(functools.partial(pairs.time_in_turn, sides), judged, is_enough)
    if failed:
        return list(map(_after_failure, judged, failed)), "a process that timed them failed"
    if len(taken) < LOOKS[0]:
        return judged, "their samples could not be taken in turn"
    return with_timings(judged, taken), paired_times.weigh(taken, cells)


def take_pairs(
    time_pair: Callable[[int], Pair],
    judged: Sequence[Cell],
    is_enough: Callable[[Sequence[TimedPair]], bool],
) -> tuple[list[TimedPair], Sequence[Cell]]:
    """The timings, and the records of the pair whose failure ended them, if one did.

    `time_pair` is given the number of rounds that suits the step.
    """
    taken: list[TimedPair] = []
    # This phase holds the first call and a few more, so the first pair errs towards few rounds.
    step_s = max(cell.phases_s.get(Phase.STEP.value, 0) for cell in judged) / 3
    for _ in range(LOOKS[-1]):
        pair = time_pair(paired_times.rounds_for(step_s))
        old, new = (cell.timing if cell.outcome is Outcome.PASS else None for cell in pair.cells)
        if old is None or new is None:
            return taken, pair.cells
        if pair.is_interleaved:
            taken.append((old, new))
        step_s = max(min(each.samples_s) for each in (old, new))
        if taken and is_enough(taken):
            break
    return taken, ()


def with_short_spins(interpreter: Interpreter) -> Interpreter:
    return dataclasses.replace(interpreter, env={**interpreter.env, **pairs.SHORT_SPINS})


def with_timings(cells: Sequence[Cell], taken: Sequence[TimedPair]) -> list[Cell]:
    return [
        dataclasses.replace(cell, timing=paired_times.merged(taken, side))
        for side, cell in enumerate(cells)
    ]


def _after_failure(judged: Cell, timed: Cell) -> Cell:
    """A cell that fails only sometimes has failed. A lack of memory may be the pair's doing."""
    if timed.outcome is Outcome.PASS:
        return judged
    if timed.outcome.failed and timed.outcome is not Outcome.OOM:
        note = "it ran once, and then failed in a process that timed it"
        return dataclasses.replace(timed, notes=(*timed.notes, note))
    return dataclasses.replace(judged, notes=(*judged.notes, f"not timed: {timed.message}"))
