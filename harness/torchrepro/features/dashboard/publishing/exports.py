"""The site's data for users' tools, as JSON and CSV. New columns go at the end."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history import states
from torchrepro.features.dashboard.history.overview import StackStatus
from torchrepro.features.dashboard.history.states import CellState
from torchrepro.features.dashboard.publishing.output import File
from torchrepro.features.dashboard.topics import upgrades
from torchrepro.features.dashboard.topics.case_pages import CasePage
from torchrepro.features.dashboard.topics.content import Content
from torchrepro.features.dashboard.topics.event_groups import EventGroup
from torchrepro.features.dashboard.topics.fuzz_findings import FuzzCause
from torchrepro.features.dashboard.topics.results import CellResult
from torchrepro.features.dashboard.topics.upgrades import Upgrade
from torchrepro.model.changes.transitions import Transition
from torchrepro.shared.codec import encode

FORMAT = 1
TABLES = ("stacks", "cells", "changes", "moves", "fuzz")


def tables(content: Content) -> Iterator[File]:
    found = {
        "stacks": list(map(_stack_row, content.overview.stacks)),
        "cells": [_cell_row(c, r) for c in content.cases.values() for r in c.results.values()],
        "changes": list(_changes(content)),
        "moves": list(map(_move_row, content.upgrades)),
        "fuzz": list(map(_fuzz_row, content.fuzz_causes)),
    }
    for name in TABLES:
        rows = found[name]
        yield f"data/{name}.json", json.dumps({"format": FORMAT, name: rows}) + "\n"
        sheet = io.StringIO()
        writer = csv.writer(sheet)
        writer.writerows([list(rows[0])] if rows else [])
        writer.writerows(map(names.spreadsheet_cell, row.values()) for row in rows)
        yield f"data/{name}.csv", sheet.getvalue()


def _who(status: StackStatus) -> dict[str, Any]:
    return {"stack": status.name, "hardware": status.hardware}


def _stack_row(status: StackStatus) -> dict[str, Any]:
    versions = encode(status.stack) or {}
    known, silent = status.faults(CellState.KNOWN)
    return {
        **_who(status),
        "state": status.verdict.word.lower(),
        "doubts": "; ".join(status.doubts),
        "last_run": status.when and status.when.isoformat(),
        "runs": len(status.history.runs),
        **{name: versions.get(name) for name in ("torch", "cudnn", "cuda", "driver", "python")},
        **{state.name.lower(): status.counts.get(state, 0) for state in states.COUNTED},
        "known_faults": known,
        "silent_known_faults": silent,
        "summary": status.summary,
    }


def _cell_row(case: CasePage, result: CellResult) -> dict[str, Any]:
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
        "command": result.command(case.source),
        "device_s": timing and timing.device_s,
        "disturbed": timing and timing.disturbed,
        "needs": result.needs,
        "variables": result.variables,
    }


def _changes(content: Content) -> Iterator[dict[str, Any]]:
    yield from _change_rows(content.groups, "runs")
    for upgrade in content.upgrades:
        yield from _change_rows(upgrade.untold, "releases")


def _change_rows(groups: Sequence[EventGroup], between: str) -> Iterator[dict[str, Any]]:
    for group in groups:
        header, moved, finding = group.run.header, group.moved, group.finding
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
                "counted_as": event.kind.words,
                "edited": event.edited,
                "bisect": finding and finding.bisect,
                "between": between,
                "against": event.since and event.since.header.stack_id.name,
            }


def _move_row(upgrade: Upgrade) -> dict[str, Any]:
    move = upgrade.move
    return {
        "old": upgrade.old.name,
        **_who(upgrade.new),
        "old_release": upgrades.release_name(upgrade.old),
        "release": upgrades.release_name(upgrade.new),
        "verdict": move.verdict,
        "conclusion": move.conclusion,
        **{
            each.name.lower(): move.transitions[each]
            for each in Transition
            if each is not Transition.NEVER_RAN
        },
    }


def _fuzz_row(cause: FuzzCause) -> dict[str, Any]:
    finding = cause.finding
    return {
        "operator": finding.operator,
        "trigger": finding.trigger,
        "outcome": finding.outcome.value,
        "symptom": finding.symptom,
        "mode": finding.mode,
        "advisory": finding.advisory,
        "case": f"fuzz/{cause.file_name}",
        "first_found": cause.nights[0].run.header.started,
        "last_found": cause.nights[-1].run.header.started,
        "stacks": "; ".join(each.title for each in cause.stacks),
    }
