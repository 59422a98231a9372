"""The data that the site's own pages draw from. They are scripts, as `file://` allows no fetch."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import json
import math
import re
import sys
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history import histories
from torchrepro.features.dashboard.history.overview import StackStatus, in_order
from torchrepro.features.dashboard.history.states import CellState
from torchrepro.features.dashboard.publishing.output import File
from torchrepro.features.dashboard.topics import upgrades
from torchrepro.features.dashboard.topics.case_pages import CasePage
from torchrepro.features.dashboard.topics.content import Content
from torchrepro.features.dashboard.topics.faults import FaultHistory
from torchrepro.features.dashboard.topics.results import CellResult
from torchrepro.model.advisories import advice, effects, symptoms
from torchrepro.model.advisories.records import ModeFamily
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import main_versions
from torchrepro.model.changes import moves, time_changes, transitions
from torchrepro.model.changes.time_changes import Clock, StepTime
from torchrepro.model.changes.transitions import Behaviour, Presumed
from torchrepro.services import known_calls
from torchrepro.shared.codec import encode

_Side = Behaviour | Presumed | None
_BRANDS = re.compile(r"^(NVIDIA|AMD|Intel\(R\)) |\((R|TM)\)| (Processor|CPU)\b")
_SHORT_MODES = {"cpu-compile": "cmp", "cuda-compile": "CMP", "cuda-cudnn-deterministic": "DET"}


class _Look(NamedTuple):
    side: int
    """Its number in the table of transitions."""
    state: str
    outcome: str | None = None
    revision: int | None = None
    """Results of one row with the same number come from the same source. 0 is unknown."""
    why: str | None = None
    backend: str | None = None
    timed: bool | None = None


def files(content: Content) -> Iterator[File]:
    statuses = [each for each in content.overview.stacks if each.stack]
    grid = _Grid(content, statuses)
    yield "data/overview.js", _script("DATA", grid.data())
    yield "data/advice.js", _script("ADVICE", _advice(content))
    yield "data/times.js", _script("TIMES", grid.times)
    yield "data/search.js", _script("SEARCH", _search(content))
    timelines = {status: _timeline(status) for status in statuses}
    for name, case in content.cases.items():
        yield f"data/timings/{names.slug(name)}.js", _script("DATA", _timings(case, timelines))


def _script(name: str, data: object) -> str:
    return f"const {name} = JSON.parse({json.dumps(json.dumps(data, separators=(',', ':')))});\n"


def _advice(content: Content) -> dict[str, Any]:
    listed = [
        {
            "name": each.name.lower(),
            "letter": each.letter,
            "title": each.title,
            "status": None if each.status is None else each.status.name.lower(),
        }
        for each in effects.Effect
    ]
    return {
        **encode(
            upgrades.table(content.overview.stacks, content.presumed).knowing(known_calls.index())
        ),
        "effects": listed,
        "harms": [each.name.lower() for each in effects.HARMS],
        "gaps": [each.name.lower() for each in effects.GAPS],
        "sentences": advice.SENTENCES,
        "scopes": advice.SCOPES,
        "fixes": advice.FIXES,
    }


class _Grid:
    """Every cell on every stack, as a number into a table of the distinct ways that cells look.

    The transition between each two behaviours of one row is given too, so the browser decides none.
    """

    def __init__(self, content: Content, statuses: Sequence[StackStatus]) -> None:
        self._content, self._statuses = content, statuses
        self._modes = in_order({mode for status in statuses for mode in status.modes})
        self._sides: dict[_Side, int] = {None: 0}
        self._looks: dict[_Look, int] = {}
        self._transitions: dict[int, dict[int, str]] = {}
        self.times: dict[str, dict[str, object]] = {}

    def data(self) -> dict[str, Any]:
        cases = list(self._content.cases.values())
        variants = [(at, case, each) for at, case in enumerate(cases) for each in case.variants]
        rows = [self._row(number, *each) for number, each in enumerate(variants)]
        return {
            "states": {each.css: {"word": each.word, "sign": each.sign} for each in CellState},
            "modes": list(map(_mode, self._modes)),
            "stacks": list(map(self._stack, self._statuses)),
            "cases": list(map(_case, cases)),
            "rows": rows,
            "looks": [
                {k: v for k, v in each._asdict().items() if v is not None} for each in self._looks
            ],
            "transitions": self._transitions,
            "harms": _by_value(moves.HARMS),
            "doubts": _by_value(moves.DOUBTS),
            "verdicts": {status.name.lower(): words for status, words in moves.VERDICTS.items()},
            "notCompared": [each.value for each in transitions.NOT_COMPARED],
        }

    def _row(self, number: int, place: int, case: CasePage, variant: str) -> dict[str, Any]:
        sides: dict[int, _Side] = {}
        revisions: dict[str | None, int] = {None: 0}
        columns = []
        for column, mode in enumerate(self._modes):
            cell = case.cell(variant, mode)
            fails = any((seen := s.of(cell).behaviour) and seen.failure for s in self._statuses)
            looks = []
            for at, status in enumerate(self._statuses):
                side: _Side = status.of(cell).behaviour
                if fails:
                    side = upgrades.as_old_side(status, cell, self._content.presumed)
                sides[code := self._sides.setdefault(side, len(self._sides))] = side
                result = case.results.get((status, cell))
                revision = revisions.setdefault(status.source_hash(cell), len(revisions))
                looks.append(self._look(status, cell, result, code, revision))
                if result and (times := _times(result)):
                    self.times[f"{number} {column} {at}"] = times
            columns.append(looks)
        self._add_transitions(sides)
        return {
            "case": place,
            "variant": names.shown(variant),
            "slug": names.slug(variant),
            "cells": columns,
        }

    def _look(
        self, status: StackStatus, cell: CellId, result: CellResult | None, side: int, revision: int
    ) -> int:
        state = status.cells[cell].state if cell in status.cells else CellState.OTHER_DEVICE
        look = _Look(side, state.css)
        if result:
            record = result.cell
            why = record.signature if record.outcome.ran else record.message
            shown = why and names.shown(why[:300]), names.shown(", ".join(record.backend))
            look = _Look(
                side, state.css, record.outcome.value, revision, *shown, bool(record.timing) or None
            )
        return self._looks.setdefault(look, len(self._looks))

    def _add_transitions(self, sides: Mapping[int, _Side]) -> None:
        for (first, old), (second, side) in itertools.product(sides.items(), repeat=2):
            if second not in (known := self._transitions.setdefault(first, {})):
                new = side if isinstance(side, Behaviour) else None
                known[second] = transitions.between(old, new).value

    def _stack(self, status: StackStatus) -> dict[str, Any]:
        last = status.history.runs[-1]
        stack = last.header.stack
        facts = histories.software(last.header) | {"GPU": stack.gpu, "CPU": stack.processor}
        previous, versions = upgrades.previous(status, self._statuses), upgrades.versions(status)
        return {
            "slug": status.slug,
            "name": names.shown(status.name),
            "hardware": names.shown(status.hardware),
            "label": names.shown(upgrades.label(status, self._statuses)),
            "torch": str(versions.torch),
            "cudnn": str(versions.cudnn) if versions.cudnn else None,
            "card": names.shown(_BRANDS.sub("", status.hardware)),
            "finished": last.finished,
            "modes": list(map(self._modes.index, status.modes)),
            "newer": list(map(self._statuses.index, upgrades.newer(status, self._statuses))),
            "previous": self._statuses.index(previous) if previous else None,
            "facts": {"State": "; ".join([status.summary, *status.doubts])}
            | {name: value and names.shown(value) for name, value in facts.items()},
        }


def _by_value(groups: Mapping[str, Sequence[transitions.Transition]]) -> dict[str, list[str]]:
    return {words: [each.value for each in members] for words, members in groups.items()}


def _mode(mode: str) -> dict[str, object]:
    """A GPU's modes are written in capitals."""
    family = ModeFamily.of(mode)
    short = names.shown(mode.rpartition("-")[2])[: 4 if mode.endswith("tf32") else 3]
    return {
        "slug": names.slug(mode),
        "name": names.shown(mode),
        "short": _SHORT_MODES.get(mode, short.upper() if family.device == "cuda" else short),
        "device": family.device,
        "code": "compiled" if family.compiled else "eager",
    }


def _case(case: CasePage) -> dict[str, object]:
    return {
        "name": names.shown(case.name),
        "page": names.slug(case.name),
        "family": names.shown(case.family),
        "trigger": names.shown(case.info.trigger).partition("\n\n")[0],
        "workaround": names.shown(case.info.workaround or ""),
        "spared": case.spared_dtypes,
    }


def _times(result: CellResult) -> dict[str, object]:
    cell = result.cell
    if not cell.timing:
        return {}
    conditions = time_changes.conditions(cell, result.run.header.stack)
    found: dict[str, object] = {"median": float(f"{cell.timing.median_s:.4g}")}
    for key, clock in (("time", Clock.WALL), ("kernels", Clock.KERNELS)):
        if isinstance(time := time_changes.step_time(cell, clock), StepTime):
            found |= {key: time, "conditions": zlib.crc32(ascii(conditions).encode())}
    if "kernels" in found and cell.timing.kernels_s:
        found["longest"] = names.shown(next(iter(cell.timing.kernels_s))[:80])
    return found | ({"disturbed": True} if cell.timing.disturbed else {})


def _described(case: CasePage, fault: FaultHistory | None) -> symptoms.Description:
    code = case.source.code if case.source else ""
    found = symptoms.describe(case.info, fault.advisory if fault else None, code)
    about = " ".join([found.about, case.report or "", *case.variants])
    return dataclasses.replace(found, name=names.shown(case.name), about=about)


def _search(content: Content) -> dict[str, Any]:
    answers, described = [], []
    for name, case in content.cases.items():
        fault = content.picture.faults.get(name)
        described.append(_described(case, fault))
        rows = fault.rows if fault else ()
        answers.append(
            {
                **_case(case),
                "extents": [
                    [str(r.family), r.found_in, r.fixed_in, r.is_unlike_report, r.silence]
                    for r in rows
                ],
            }
        )
    return {"index": encode(symptoms.index(described)), "cases": answers}


def _timings(case: CasePage, timelines: Mapping[StackStatus, Any]) -> dict[str, Any]:
    cells, stacks = {}, set()
    for (status, cell), result in case.results.items():
        series = status.history.cells[cell]
        if not any(map(math.isfinite, series.median + series.disturbed)):
            continue
        timing = result.cell.timing
        stacks.add(status)
        cells[result.anchor] = {
            "stack": status.slug,
            "cell": names.shown(f"{cell.variant}, {cell.mode}"),
            "now": timing and [timing.median_s, timing.device_s, timing.disturbed],
            "times": _floats(series.low + series.median + series.high),
            "kernels": _floats_if_any(series.kernels),
            "disturbed": _floats_if_any(series.disturbed),
            "steps": [[each.at, each.ratio, each.settled] for each in status.steps[cell]],
            "edits": _edits(series),
        }
    return {
        "stacks": {s.slug: each for s, each in timelines.items() if s in stacks},
        "cells": cells,
    }


def _timeline(status: StackStatus) -> dict[str, Any]:
    runs = status.history.runs
    return {
        "name": names.shown(status.name),
        "hardware": names.shown(status.hardware),
        "times": [round(run.when.timestamp(), 3) for run in runs],
        "versions": [
            [each.start, names.shown(main_versions(runs[each.start].header.stack))]
            for each in status.history.version_spans
        ],
    }


def _edits(series: histories.CellHistory) -> list[int]:
    """The runs at which the case itself had changed."""
    if len(set(series.bases) - {None}) < 2:
        return []
    known = [(at, basis) for at, basis in enumerate(series.bases) if basis]
    return [at for (_, old), (at, new) in itertools.pairwise(known) if old != new]


def _floats_if_any(values: array[float]) -> str | None:
    return _floats(values[:]) if any(map(math.isfinite, values)) else None


def _floats(values: array[float]) -> str:
    if sys.byteorder == "big":
        values.byteswap()
    return base64.b64encode(values.tobytes()).decode()
