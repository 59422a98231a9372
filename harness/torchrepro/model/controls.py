"""Deciding `slow`: a cell against its case's own control variant."""

from __future__ import annotations

import dataclasses

from torchrepro.model import text
from torchrepro.model.records import Cell
from torchrepro.protocol import ControlInfo, Outcome, Timing

_MEASURES = {"time": "step time", "first": "first-step time", "memory": "peak memory"}
# Below these values, a ratio shows only the noise of the clock or of the allocator.
FLOORS = {"time": 1e-5, "first": 0.01, "memory": float(1 << 20)}


def against_control(cell: Cell, control: Cell, rule: ControlInfo) -> Cell:
    if cell.outcome is not Outcome.PASS:
        return cell
    mine, theirs = _value(cell.timing, rule.measure), _value(control.timing, rule.measure)
    what = _MEASURES[rule.measure]
    if mine is None or theirs is None:
        why = f"the control {rule.variant!r} gave no {what}: {control.message or 'not measured'}"
        return dataclasses.replace(cell, outcome=Outcome.INCONCLUSIVE, message=why)
    ratio = mine / max(theirs, FLOORS[rule.measure])
    show = text.size if rule.measure == "memory" else text.seconds
    summary = (
        f"{what} is {ratio:,.1f}x that of {rule.variant}: "
        f"{show(mine)} against {show(theirs)}, limit {rule.ratio:g}x"
    )
    # Waiting for a core only adds time, so it matters only on the side that came out behind.
    behind = control if ratio <= rule.ratio else cell
    doubtful = rule.measure == "time" and behind.timing is not None and behind.timing.disturbed
    if doubtful:
        summary += f", but {behind.variant} had to wait for cores"
    if ratio <= rule.ratio:
        checked = cell.checked and not doubtful
        return dataclasses.replace(cell, checked=checked, notes=(*cell.notes, summary))
    if doubtful:
        return dataclasses.replace(cell, outcome=Outcome.INCONCLUSIVE, message=summary)
    signature = f"{what} far above {rule.variant}"
    return dataclasses.replace(cell, outcome=Outcome.SLOW, signature=signature, message=summary)


def _value(timing: Timing | None, measure: str) -> float | None:
    if timing is None:
        return None
    return {"time": timing.median_s, "first": timing.first_s, "memory": timing.peak_bytes}[measure]
