"""Turning a run's failures into expectations, pinned to its stack."""

import dataclasses
import json
from collections.abc import Sequence

from packaging.version import InvalidVersion, Version

from torchrepro.model.cells.records import Cell, Run
from torchrepro.model.known import matching
from torchrepro.model.known.expectations import Expectation, weigh
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.stacks import Stack


def accepted(run: Run, already: Sequence[Expectation]) -> list[Expectation]:
    """An entry for each failure that neither the run nor `already` knew, with its modes merged."""
    stack = run.header.stack
    modes: dict[Expectation, list[str]] = {}
    for cell in run.cells:
        if cell.is_new_failure and weigh(cell, stack, already).is_new_failure:
            modes.setdefault(_entry(cell, stack, run.header.id), []).append(cell.mode)
    return [dataclasses.replace(entry, modes=tuple(sorted(each))) for entry, each in modes.items()]


def as_toml(entries: Sequence[object], table: str = "known") -> str:
    tables = []
    for entry in entries:
        pairs = [f"{key} = {_value(value)}" for key, value in encode(entry).items() if value]
        tables.append("\n".join([f"[[{table}]]", *pairs, ""]))
    return "\n".join(tables)


def _entry(cell: Cell, stack: Stack, run_id: str) -> Expectation:
    on_gpu = cell.device == "cuda"
    return Expectation(
        cell.case,
        variant=(cell.variant,),
        torch=pin(stack.torch),
        cudnn=pin(stack.cudnn) if on_gpu else None,
        gpu=stack.gpu if on_gpu else None,
        cpu=None if on_gpu else stack.cpu_isa,
        outcome=cell.outcome,
        signature=matching.full_signature(cell),
        exact=bool(cell.signature) and not cell.faults,
        report=cell.source if cell.matches_report else None,
        reason=f"accepted from run {run_id}",
    )


def pin(version: str | None) -> str | None:
    try:
        return f"=={Version(version).base_version}" if version else None
    except InvalidVersion:
        return None


def _value(value: object) -> str:
    """JSON's strings and lists are TOML's, but for DEL and halves of surrogate pairs."""
    written = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return written.encode(errors="replace").decode()
