"""How cells read in a terminal: one failure, and the closing table."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torchrepro.model import text
from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import Cell, Citation, Expected
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

_MARKS = {
    "*": "the mode allows cuDNN, but the step never reached it",
    "?": "it ran, but not all of its values were checked",
}


def failure(cell: Cell, stack: Stack, again: str, passes: Sequence[str] = ()) -> str:
    """What failed, where, on what, what still works, and how to run it again."""
    other = "" if cell.matches_report else "this is not the symptom of "
    kernels = f" ({', '.join(cell.kernels[:4])})" if cell.kernels else ""
    rows = [
        (cell.outcome.value, cell.message),
        ("at", cell.location),
        ("reading", reading(cell) and f"{reading(cell)}: {other}{cell.source}"),
        ("history", came_back(cell)),
        ("stack", stack.brief(cell.device)),
        ("backend", ", ".join(cell.backend) + kernels),
        *(("note", note) for note in cell.notes),
        ("shared", cell.when_shared and cell.when_shared.message),
        ("passes", ", ".join(passes)),
        ("again", again),
    ]
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(
        f"  {label:{width}}" + text.printable(value).strip().replace("\n", "\n  " + " " * width)
        for label, value in rows
        if value
    )


def reading(cell: Cell) -> str | None:
    """What a failure says of its case's report."""
    if not cell.outcome.failed or not cell.source:
        return None
    return "this report's bug is present" if cell.matches_report else "something else went wrong"


def came_back(cell: Cell) -> str | None:
    why = cell.advisory and cell.advisory.came_back
    return f"this fault has come back: {why}" if why else None


def known_faults(cells: Iterable[Cell]) -> list[str]:
    """A line for each case that fails as its advisory says: silent ones, then those with a fix."""
    by_case: dict[str, list[tuple[Cell, Citation]]] = defaultdict(list)
    for cell in cells:
        if cell.advisory and cell.expected is Expected.KNOWN:
            by_case[cell.case].append((cell, cell.advisory))
    rows = []
    for case, cited in by_case.items():
        is_silent = any(cell.outcome is Outcome.WRONG for cell, _ in cited)
        found = min((each.found_in for _, each in cited), key=_numbers)
        fixes = [each.fixed_in or "" for _, each in cited]
        fix = f"fixed in {max(fixes, key=_numbers)}" if all(fixes) else "no fix known"
        kind = "silent" if is_silent else cited[0][0].outcome.value
        line = f"{case} ({kind}): found in {found}, {fix}"
        way = next((f"; way round: {each.workaround}" for _, each in cited if each.workaround), "")
        rows.append((not is_silent, not all(fixes), text.printable(line + way)))
    return [line for _, _, line in sorted(rows)]


def _numbers(versions: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", versions)]


def by_failure(cells: Iterable[Cell]) -> list[tuple[Cell, str]]:
    """One cell for each way in which a variant fails, with the variant's name and its modes."""
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.id.variant_label, cell.outcome, cell.signature].append(cell)
    return [
        (group[0], f"{name} in {', '.join(cell.mode for cell in group)}")
        for (name, _, _), group in groups.items()
    ]


def messages(cells: Iterable[Cell]) -> list[str]:
    lines = []
    for cell, where in by_failure(cells):
        first, *rest = text.printable(cell.message or cell.outcome.value).strip().split("\n")
        lines += [text.printable(f"{where}: ") + first, *(f"  {each}" for each in rest if each)]
    return lines


def abridged(cell: Cell) -> Cell:
    """Without the bulk that no summary reads, since a run holds every cell until its end."""
    return dataclasses.replace(
        cell,
        message=None if cell.is_new_failure else cell.message,
        errors=(),
        faults=(),
        kernels=(),
        warnings=(),
        graph_breaks=(),
        phases_s={},
        timing=cell.timing and dataclasses.replace(cell.timing, samples_s=()),
    )


def matrix(cells: Sequence[Cell]) -> list[str]:
    """Cases by modes, with a key to the marks in it. What could only be skipped is left out."""
    shown = [cell for cell in cells if not cell.lacks_its_device]
    if not shown:
        return []
    modes = [name for name in MODES if any(cell.mode == name for cell in shown)]
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for cell in shown:
        rows[cell.id.variant_label][cell.mode] = _entry(cell)
    body = [[name, *(entries.get(mode, "-") for mode in modes)] for name, entries in rows.items()]
    used = {mark for cell in shown for mark in _marks(cell)}
    key = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in used]
    return text.table([["case", *modes], *body]) + key


def remarks(cells: Sequence[Cell]) -> list[str]:
    """What the table cannot show: skips and notes."""
    lines = []
    said: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.outcome is Outcome.SKIP and not cell.lacks_its_device:
            said["skipped", cell.message or ""].append(cell)
        elif cell.outcome is Outcome.PASS:
            for note in cell.notes:
                said["note", note].append(cell)
    for (kind, words), about in said.items():
        names = [about[0].label] if len(about) == 1 else dict.fromkeys(c.case for c in about)
        lines.append(f"{kind}: {', '.join(names)}: {words}")
    return [text.printable(line) for line in lines]


def tally(cells: Iterable[Cell]) -> str:
    counts = Counter(
        "known" if cell.expected is Expected.KNOWN else cell.outcome.value for cell in cells
    )
    return ", ".join(f"{number} {name}" for name, number in counts.most_common())


def _entry(cell: Cell) -> str:
    word = cell.outcome.value
    if cell.expected is Expected.KNOWN:
        word = f"known {word}"
    elif cell.expected is Expected.FIXED:
        word = "fixed"
    elif cell.outcome.failed:
        word = word.upper()
    timing = cell.timing if cell.outcome in (Outcome.PASS, Outcome.SLOW) else None
    return word + _marks(cell) + (f" {text.seconds(timing.median_s)}" if timing else "")


def _marks(cell: Cell) -> str:
    is_unchecked = cell.outcome is Outcome.PASS and not cell.checked
    return ("*" if cell.missed_cudnn else "") + ("?" if is_unchecked else "")
