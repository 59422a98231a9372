"""The site's data: JSON and CSV for users' tools, and scripts for its own pages."""

from __future__ import annotations

import base64
import csv
import io
import itertools
import json
import math
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchrepro.codec import encode
from torchrepro.features.dashboard import names, tracks
from torchrepro.features.dashboard.board import Board, Column, in_order
from torchrepro.features.dashboard.dossiers import Dossier, Result
from torchrepro.features.dashboard.news import Item
from torchrepro.features.dashboard.output import File
from torchrepro.features.dashboard.states import State

FORMAT = 1


def tables(board: Board, dossiers: Mapping[str, Dossier], items: Sequence[Item]) -> Iterator[File]:
    found = {
        "stacks": list(map(_stack_row, board.columns)),
        "cells": [_cell_row(d, each) for d in dossiers.values() for each in d.results.values()],
        "changes": [row for item in items for row in _change_rows(item)],
    }
    for name, rows in found.items():
        yield f"data/{name}.json", json.dumps({"format": FORMAT, name: rows}) + "\n"
        sheet = io.StringIO()
        writer = csv.writer(sheet)
        writer.writerows([list(rows[0])] if rows else [])
        writer.writerows(map(names.spreadsheet_cell, row.values()) for row in rows)
        yield f"data/{name}.csv", sheet.getvalue()


def overview(board: Board, dossiers: Mapping[str, Dossier]) -> str:
    """For the matrix and the comparison. A script, because `file://` allows no fetch."""
    columns = [each for each in board.columns if each.stack]
    modes = in_order({mode for column in columns for mode in column.modes})
    rows = []
    for name, dossier in dossiers.items():
        source = dossier.source
        about = [dossier.report, *([source.trigger, source.family] if source else [])]
        for variant in dossier.variants:
            cells = [
                [_brief(dossier.results.get((c, (name, variant, mode)))) for mode in c.modes]
                for c in columns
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
            "stacks": list(map(_stack_entry, columns)),
            "rows": rows,
        }
    )


def timings(dossier: Dossier, timelines: Mapping[Column, Any]) -> str:
    cells = {
        result.anchor: {
            "stack": column.slug,
            "cell": names.shown(f"{key[1]}, {key[2]}"),
            "now": result.quartiles,
            "times": _floats(series.low + series.median + series.high),
            "steps": [[each.at, each.ratio, each.settled] for each in column.steps[key]],
            "edits": _edits(series),
        }
        for (column, key), result in dossier.results.items()
        if any(map(math.isfinite, (series := column.track.series[key]).median))
    }
    return _script({"stacks": {c.slug: each for c, each in timelines.items()}, "cells": cells})


def timeline(column: Column) -> dict[str, Any]:
    runs = column.track.runs
    return {
        "name": names.shown(column.track.name),
        "hardware": names.shown(column.track.hardware),
        "times": [round(run.when.timestamp(), 3) for run in runs],
        "versions": [
            [each.start, names.shown(tracks.versions(runs[each.start].header.stack))]
            for each in column.track.epochs
        ],
    }


def _edits(series: tracks.Series) -> list[int]:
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


def _brief(result: Result | None) -> dict[str, Any] | None:
    if result is None:
        return None
    cell = result.cell
    why = cell.signature if cell.outcome.ran else cell.message
    entry = {
        "state": result.state.css,
        "outcome": cell.outcome.value,
        "why": why and names.shown(why[:300]),
        "backend": names.shown(", ".join(cell.backend)),
        "time": result.quartiles and [float(f"{each:.4g}") for each in result.quartiles],
        "basis": result.quartiles and f"{cell.source_hash}/{cell.threads}",
    }
    return {name: value for name, value in entry.items() if value}


def _stack_entry(column: Column) -> dict[str, Any]:
    stack = column.stack
    assert stack is not None
    facts = tracks.software(stack) | {"GPU": stack.gpu, "CPU": stack.processor}
    return {
        "slug": column.slug,
        "name": names.shown(column.track.name),
        "hardware": names.shown(column.track.hardware),
        "modes": list(map(names.slug, column.modes)),
        "facts": {"State": "; ".join([column.headline, *column.doubts])}
        | {name: value and names.shown(value) for name, value in facts.items()},
    }


def _who(column: Column) -> dict[str, Any]:
    return {"stack": column.track.name, "hardware": column.track.hardware}


def _stack_row(column: Column) -> dict[str, Any]:
    versions = encode(column.stack) or {}
    return {
        **_who(column),
        "state": column.verdict.word.lower(),
        "doubts": "; ".join(column.doubts),
        "last_run": column.when and column.when.isoformat(),
        "runs": len(column.track.runs),
        **{name: versions.get(name) for name in ("torch", "cudnn", "cuda", "driver", "python")},
        **{state.name.lower(): column.counts.get(state, 0) for state in State},
    }


def _cell_row(dossier: Dossier, result: Result) -> dict[str, Any]:
    cell, header, timing = result.cell, result.run.header, result.cell.timing
    return {
        **_who(result.column),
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
        "command": dossier.command(result),
    }


def _change_rows(item: Item) -> Iterator[dict[str, Any]]:
    header, moved = item.run.header, item.moved
    for change in item.changes:
        yield {
            "started": header.started,
            "run": header.id,
            **_who(item.column),
            "change": change.kind.value,
            **dict(zip(("case", "variant", "mode"), change.key, strict=True)),
            "detail": change.detail,
            "known": change.known,
            "undone": change.undone,
            "versions": moved,
        }
