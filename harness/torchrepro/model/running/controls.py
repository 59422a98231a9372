"""Deciding `slow`: a cell against its case's own control variant."""

import dataclasses

from torchrepro.model import text
from torchrepro.model.cells.records import Cell
from torchrepro.model.changes import time_changes
from torchrepro.shared.messages.case_info import ControlInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Timing

_MEASURES = {
    "time": "step time",
    "first": "first-step time",
    "memory": "peak memory",
    "kernels": "kernel time",
}
# Below these values, a ratio shows only the noise of the clock or of the allocator.
FLOORS = {"time": 1e-5, "first": 0.01, "memory": float(1 << 20), "kernels": 1e-4}


def floors_of(rule: ControlInfo) -> dict[str, float]:
    """For each measure that the rule limits. A limit on time holds for the kernels too."""
    measures = [rule.measure, *(["kernels"] if rule.measure == "time" else [])]
    return {each: FLOORS[each] for each in measures}


def against_control(cell: Cell, control: Cell, rule: ControlInfo) -> Cell:
    if cell.outcome is not Outcome.PASS:
        return cell
    mine, theirs = _value(cell.timing, rule.measure), _value(control.timing, rule.measure)
    what = _MEASURES[rule.measure]
    if mine is None or theirs is None:
        why = f"the control {rule.variant!r} gave no {what}: {control.message or 'not measured'}"
        return dataclasses.replace(cell, outcome=Outcome.INCONCLUSIVE, message=why)
    is_over, summary = _weigh(rule.measure, mine, theirs, rule)
    # Waiting for a core only adds time, so it matters only on the side that came out behind.
    behind = cell if is_over else control
    doubtful = rule.measure == "time" and behind.timing is not None and behind.timing.disturbed
    if doubtful:
        summary += f", but {behind.variant} had to wait for cores"
    on_gpu = _value(cell.timing, "kernels"), _value(control.timing, "kernels")
    if "kernels" in floors_of(rule) and on_gpu[0] and on_gpu[1]:
        kernels_are_over, more = _weigh("kernels", on_gpu[0], on_gpu[1], rule)
        summary += f"; {more}"
        if kernels_are_over:
            is_over, doubtful = True, False
            kernel = time_changes.moved_kernel(control.timing, cell.timing)
            summary += f"; most of all {kernel}" if kernel else ""
    if not is_over:
        checked = cell.checked and not doubtful
        return dataclasses.replace(cell, checked=checked, notes=(*cell.notes, summary))
    if doubtful:
        return dataclasses.replace(cell, outcome=Outcome.INCONCLUSIVE, message=summary)
    signature = f"{what} far above {rule.variant}"
    return dataclasses.replace(cell, outcome=Outcome.SLOW, signature=signature, message=summary)


def _weigh(measure: str, mine: float, theirs: float, rule: ControlInfo) -> tuple[bool, str]:
    """Whether the cell is over its limit, and the figures. The floor raises only the limit."""
    show, floor = text.size if measure == "memory" else text.seconds, FLOORS[measure]
    most = rule.ratio * max(theirs, floor)
    relation = f"is {mine / theirs:,.1f}x" if theirs else "against"
    limit = f"{rule.ratio:g}x"
    if theirs < floor:
        limit = f"{show(most)}, since a control under {show(floor)} is mostly noise"
    figures = f"{show(mine)} against {show(theirs)}, limit {limit}"
    return mine > most, f"{_MEASURES[measure]} {relation} that of {rule.variant}: {figures}"


def _value(timing: Timing | None, measure: str) -> float | None:
    if timing is None:
        return None
    return {
        "time": timing.median_s,
        "first": timing.first_s,
        "memory": timing.peak_bytes,
        "kernels": timing.device_s,
    }[measure]
