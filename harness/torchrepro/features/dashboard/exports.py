"""The site's data: JSON and CSV for users' tools, and scripts for its own pages."""

from __future__ import annotations

import base64
import csv
import io
import itertools
import json
import math
import sys
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchrepro.codec import encode
from torchrepro.features.dashboard import histories, names
from torchrepro.features.dashboard.case_pages import CasePage, Result
from torchrepro.features.dashboard.event_groups import EventGroup
from torchrepro.features.dashboard.output import File
from torchrepro.features.dashboard.overview import Overview, StackStatus, in_order
from torchrepro.features.dashboard.states import State
from torchrepro.model import time_changes, transitions
from torchrepro.model.records import main_versions
from torchrepro.model.time_changes import Clock, StepTime
from torchrepro.model.transitions import Behaviour

FORMAT = 1


def tables(
    overview: Overview, cases: Mapping[str, CasePage], groups: Sequence[EventGroup]
) -> Iterator[File]:
    found = {
        "stacks": list(map(_stack_row, overview.stacks)),
        "cells": [_cell_row(d, each) for d in cases.values() for each in d.results.values()],
        "changes": [row for group in groups for row in _change_rows(group)],
    }
    for name, rows in found.items():
        yield f"data/{name}.json", json.dumps({"format": FORMAT, name: rows}) + "\n"
        sheet = io.StringIO()
        writer = csv.writer(sheet)
        writer.writerows([list(rows[0])] if rows else [])
        writer.writerows(map(names.spreadsheet_cell, row.values()) for row in rows)
        yield f"data/{name}.csv", sheet.getvalue()


def matrix(overview: Overview, cases: Mapping[str, CasePage]) -> str:
    """The matrix's and the comparison's data. It is a script, since `file://` allows no fetch."""
    statuses = [each for each in overview.stacks if each.stack]
    modes = in_order({mode for status in statuses for mode in status.modes})
    numbers: dict[Behaviour | None, int] = {None: 0}
    rows = []
    for name, case in cases.items():
        source = case.source
        about = [case.report, *([source.trigger, source.family] if source else [])]
        for variant in case.variants:
            cells = [
                [_brief(case.result(c, variant, mode), numbers) for mode in c.modes]
                for c in statuses
            ]
            rows.append(
                {
                    "case": names.shown(name),
                    "variant": names.shown(variant),
                    "page": names.slug(name),
                    "slug": names.slug(variant),
                    "about": " ".join(filter(None, about)),
                    "cells": cells,
                }
            )
    return _script(
        {
            "states": {each.css: {"word": each.word, "sign": each.sign} for each in State},
            "modes": {names.slug(mode): names.shown(mode) for mode in modes},
            "stacks": list(map(_stack_entry, statuses)),
            "rows": rows,
            "transitions": _transitions(statuses, numbers),
        }
    )


def timings(case: CasePage, timelines: Mapping[StackStatus, Any]) -> str:
    cells = {
        result.anchor: {
            "stack": status.slug,
            "cell": names.shown(f"{cell.variant}, {cell.mode}"),
            "now": result.quartiles,
            "times": _floats(series.low + series.median + series.high),
            "kernels": _floats(series.kernels[:])
            if any(map(math.isfinite, series.kernels))
            else None,
            "steps": [[each.at, each.ratio, each.settled] for each in status.steps[cell]],
            "edits": _edits(series),
        }
        for (status, cell), result in case.results.items()
        if any(map(math.isfinite, (series := status.history.cells[cell]).median))
    }
    return _script({"stacks": {c.slug: each for c, each in timelines.items()}, "cells": cells})


def timeline(status: StackStatus) -> dict[str, Any]:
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


def _floats(values: array[float]) -> str:
    if sys.byteorder == "big":
        values.byteswap()
    return base64.b64encode(values.tobytes()).decode()


def _script(data: object) -> str:
    return f"const DATA = JSON.parse({json.dumps(json.dumps(data, separators=(',', ':')))});\n"


def _transitions(
    stacks: Sequence[StackStatus], numbers: Mapping[Behaviour | None, int]
) -> dict[str, str]:
    """The answer for each pair of behaviours that one cell shows, so the browser decides none."""
    found = {}
    for cell in sorted({cell for each in stacks for cell in each.cells}):
        seen = sorted({each.of(cell).behaviour for each in stacks}, key=numbers.__getitem__)
        for old, new in itertools.product(seen, seen):
            found[f"{numbers[old]} {numbers[new]}"] = transitions.between(old, new).value
    return found


def _brief(result: Result | None, numbers: dict[Behaviour | None, int]) -> dict[str, Any] | None:
    if result is None:
        return None
    cell = result.cell
    why = cell.signature if cell.outcome.ran else cell.message
    conditions = time_changes.conditions(cell, result.run.header.stack)
    entry: dict[str, object] = {
        "behaviour": numbers.setdefault(result.status.of(cell.id).behaviour, len(numbers)),
        "state": result.state.css,
        "outcome": cell.outcome.value,
        "why": why and names.shown(why[:300]),
        "backend": names.shown(", ".join(cell.backend)),
        "median": result.quartiles and float(f"{result.quartiles[1]:.4g}"),
    }
    for key, clock in (("time", Clock.WALL), ("kernels", Clock.KERNELS)):
        if isinstance(time := time_changes.step_time(cell, clock), StepTime):
            entry |= {key: time, "conditions": zlib.crc32(ascii(conditions).encode())}
    if "kernels" in entry and cell.timing and cell.timing.kernels_s:
        entry["longest"] = names.shown(next(iter(cell.timing.kernels_s))[:80])
    return {name: value for name, value in entry.items() if value}


def _stack_entry(status: StackStatus) -> dict[str, Any]:
    stack = status.stack
    assert stack is not None
    facts = histories.software(status.history.runs[-1].header) | {
        "GPU": stack.gpu,
        "CPU": stack.processor,
    }
    return {
        "slug": status.slug,
        "name": names.shown(status.name),
        "hardware": names.shown(status.hardware),
        "modes": list(map(names.slug, status.modes)),
        "facts": {"State": "; ".join([status.headline, *status.doubts])}
        | {name: value and names.shown(value) for name, value in facts.items()},
    }


def _who(status: StackStatus) -> dict[str, Any]:
    return {"stack": status.name, "hardware": status.hardware}


def _stack_row(status: StackStatus) -> dict[str, Any]:
    versions = encode(status.stack) or {}
    return {
        **_who(status),
        "state": status.verdict.word.lower(),
        "doubts": "; ".join(status.doubts),
        "last_run": status.when and status.when.isoformat(),
        "runs": len(status.history.runs),
        **{name: versions.get(name) for name in ("torch", "cudnn", "cuda", "driver", "python")},
        **{state.name.lower(): status.counts.get(state, 0) for state in State},
    }


def _cell_row(case: CasePage, result: Result) -> dict[str, Any]:
    cell, header, timing = result.cell, result.run.header, result.cell.timing
    return {
        **_who(result.status),
        "torch": header.stack.torch,
        "cudnn": header.stack.cudnn,
        "case": cell.case,
        "variant": cell.variant,
        "mode": cell.mode,
        "state": result.state.word,
        "outcome": cell.outcome.value,
        "signature": cell.signature,
        "message": cell.message,
        "backend": " ".join(cell.backend),
        "error": max((each.overall for each in cell.errors), default=None),
        "median_s": timing and timing.median_s,
        "first_s": timing and timing.first_s,
        "peak_bytes": timing and timing.peak_bytes,
        "run": header.id,
        "started": header.started,
        "command": case.command(result),
        "device_s": timing and timing.device_s,
    }


def _change_rows(group: EventGroup) -> Iterator[dict[str, Any]]:
    header, moved = group.run.header, group.moved
    for event in group.events:
        yield {
            "started": header.started,
            "run": header.id,
            **_who(group.status),
            "change": event.kind.value,
            **event.cell._asdict(),
            "detail": event.detail,
            "known": event.known,
            "undone": event.undone,
            "versions": moved,
        }
