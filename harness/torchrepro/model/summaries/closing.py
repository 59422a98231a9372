"""The short answer at the end of a run, which fits one screen whatever the run's size."""

import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torchrepro.model import text
from torchrepro.model.cells import signatures
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Absence, Cell, Expected
from torchrepro.model.running import sharing
from torchrepro.model.summaries import summary
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

MOST_LINES = 23
"""pytest's heading above them and its own last line make 25."""
WIDTH = 120
_INDENT = "  "
_MAIN = 8


@dataclass(frozen=True)
class Section:
    headline: str
    details: Sequence[str] = ()
    """They are cut to the lines that are left once every headline has its own."""
    weight: int = 1
    """How many lines it takes for each one of the other sections, after its first."""


def lines(
    stack: Stack,
    cells: Sequence[Cell],
    *,
    named: Collection[CellId] = (),
    footer: Sequence[str] = (),
    strict: bool = False,
) -> list[str]:
    """`named` are the cells that the command line named. `footer` is kept whole."""
    known = [cell for cell in cells if cell.expected is Expected.KNOWN]
    sections = [
        *_new(cells, strict),
        *_inconclusive(cells),
        *_disagreeing(cells),
        *_fixed(cells),
        *_known(known, named),
        *_passed(cells),
        *_skipped(cells),
    ]
    head = [*stack.lines(), ""]
    room = MOST_LINES - len(head) - len(sections) - len(footer)
    body = []
    for section, share in zip(sections, _shares(sections, room), strict=True):
        body += [section.headline, *(_INDENT + each for each in _cut(section.details, share))]
    return [text.printable(line).replace("\n", " ") for line in [*head, *body, *footer]]


def _new(cells: Sequence[Cell], strict: bool) -> list[Section]:
    new = [cell for cell in cells if cell.is_new_failure]
    if not any(cell.outcome.ran for cell in cells):
        return [Section("no cell ran, so nothing is known of this stack")]
    label = "failed" if strict else "new failures"
    if not new:
        return [Section(f"{label}: none")]
    details = []
    for cell, where in summary.by_failure(new):
        remark = summary.came_back(cell) or summary.reading(cell)
        reading = f" ({remark})" if remark else ""
        headline = signatures.headline(cell.outcome.value, cell.signature)
        details.append(f"{where}: {headline}{reading}")
    return [Section(f"{label}: {_extent(new)}", details, _MAIN)]


def _inconclusive(cells: Sequence[Cell]) -> list[Section]:
    unsure = [cell for cell in cells if cell.outcome is Outcome.INCONCLUSIVE]
    return [Section(f"inconclusive: {_extent(unsure)}", _names(unsure))] if unsure else []


def _disagreeing(cells: Sequence[Cell]) -> list[Section]:
    found = [cell for cell in cells if cell.when_shared]
    details = [f"{cell.label}: {sharing.disagreement(cell)}" for cell in found]
    return [Section(f"differ in a shared process: {_extent(found)}", details)] if found else []


def _fixed(cells: Sequence[Cell]) -> list[Section]:
    fixed = [cell for cell in cells if cell.expected is Expected.FIXED]
    places = [where for _, where in summary.by_failure(fixed)]
    if len(places) > 1:
        return [Section(f"fixed, though known to fail: {_extent(fixed)}", _names(fixed))]
    return [Section(f"fixed, though known to fail: {each}") for each in places]


def _known(known: Sequence[Cell], named: Collection[CellId]) -> list[Section]:
    if not known:
        return []
    silent = [cell for cell in known if cell.outcome is Outcome.WRONG]
    headline = f"known faults: {_cases(known):,} present, {_cases(silent):,} of them silent"
    advised = {cell.case for cell in known if cell.advisory}
    details = [*_names(c for c in silent if c.case not in advised), *summary.known_faults(known)]
    sections = [Section(headline + (" (wrong values, no error)" if silent else ""), details, _MAIN)]
    if messages := summary.messages([cell for cell in known if cell.id in named]):
        sections.append(Section("known failures that you named:", messages))
    return sections


def _passed(cells: Sequence[Cell]) -> list[Section]:
    passed = [cell for cell in cells if cell.outcome is Outcome.PASS]
    unchecked = [cell for cell in passed if not cell.checked]
    headline = f"passed: {text.counted(len(passed), 'cell')}, {len(unchecked):,} of them unchecked"
    reasons = {(cell.case, cell.notes[-1] if cell.notes else ""): None for cell in unchecked}
    details = [f"{case}: {note}" if note else case for case, note in reasons]
    return [Section(headline, details)] if passed else []


def _skipped(cells: Sequence[Cell]) -> list[Section]:
    skipped = [cell for cell in cells if cell.outcome is Outcome.SKIP and not cell.lacks_its_device]
    names: dict[str | None, set[str]] = {}
    for cell in skipped:
        names.setdefault(cell.message, set()).add(cell.case)
    reasons = [
        f"{', '.join(sorted(cases)) if len(cases) < 3 else f'{len(cases)} cases'}: {message}"
        for message, cases in sorted(names.items(), key=lambda each: -len(each[1]))
    ]
    sections = [Section(f"skipped: {_extent(skipped)}", reasons)] if skipped else []
    if without := [cell for cell in cells if cell.absence is Absence.NO_GPU]:
        count = text.counted(len(without), "cell")
        sections.append(Section(f"{without[0].message}: the CUDA modes were skipped ({count})"))
    return sections


def _shares(sections: Sequence[Section], room: int) -> list[int]:
    """The sections take their lines in turn, so that a long list crowds out no other."""
    wants = [
        (rank / section.weight, place)
        for place, section in enumerate(sections)
        for rank in range(min(len(section.details), room))
    ]
    granted = [place for _, place in sorted(wants)[:room]]
    return [granted.count(place) for place in range(len(sections))]


def _cut(details: Sequence[str], share: int) -> Sequence[str]:
    if share == 0 or len(details) <= share:
        return details[:share]
    return [*details[: share - 1], f"{details[share - 1]} (and more: -v shows all)"]


def _names(cells: Iterable[Cell]) -> list[str]:
    """The cells' cases, as many to a line as fit."""
    names = ", ".join(dict.fromkeys(cell.case for cell in cells))
    return textwrap.wrap(names, WIDTH - len(_INDENT), break_long_words=False)


def _cases(cells: Iterable[Cell]) -> int:
    return len({cell.case for cell in cells})


def _extent(cells: Sequence[Cell]) -> str:
    return f"{text.counted(len(cells), 'cell')} of {text.counted(_cases(cells), 'case')}"
