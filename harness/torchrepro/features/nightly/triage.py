"""Looking into a new failure: is it real, and which version brought it?"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchrepro.features.bisect.bisector import bisect
from torchrepro.features.bisect.results import Bisection
from torchrepro.features.bisect.trials import BisectRequest, versions_between
from torchrepro.features.nightly.baseline import Baseline
from torchrepro.features.nightly.plans import NightPlan
from torchrepro.model import versions
from torchrepro.model.cells.cell_ids import Selector
from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import Cell
from torchrepro.model.changes.nights import ChangedCell
from torchrepro.model.environments import Environment
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.model.versions import PART_NAMES
from torchrepro.services import catalog
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

_MOST_RERUN_CELLS = 60  # When everything breaks at once, it is not by chance.


def examine(
    cells: Sequence[Cell],
    baseline: Baseline,
    environment: Environment,
    runner: Runner,
    plan: NightPlan,
    say: Progress,
) -> tuple[ChangedCell, ...]:
    paths = {
        catalog.source_hash(path): path
        for target in catalog.resolve(plan.cases)
        for path in target.files()
    }
    findings = []
    bisected: set[str] = set()
    for number, cell in enumerate(cells):
        finding, path = ChangedCell.of(cell), paths.get(cell.source_hash or "")
        if path and number < _MOST_RERUN_CELLS:
            finding = _rerun(cell, path, runner, plan.reruns)
            say(f"{cell.label}: {cell.outcome.value}, {finding.reading}")
        has_turn = cell.case not in bisected and len(bisected) < plan.bisects
        old = baseline.behaviours.get(cell.id)
        if path and has_turn and not finding.flaky and old and old.outcome.ran:
            spans = moved(baseline.stacks[cell.id], runner.stack, environment, cell.device)
            if spans:
                bisected.add(cell.case)
                answer = "; ".join(_answers(cell, path, spans, environment, plan, say))
                finding = dataclasses.replace(finding, bisect=answer)
        findings.append(finding)
    return tuple(findings)


def moved(old: Stack, new: Stack, environment: Environment, device: str) -> dict[str, str]:
    """The ranges to search. A cuDNN that came with torch is left to the search over torch."""
    parts = ["torch"]
    if device == "cuda" and (environment.cudnn or old.torch == new.torch):
        parts.append("cudnn")
    spans = {}
    for part in parts:
        ends = {_release(found) for each in (old, new) if (found := getattr(each, part))}
        if len(ends) == 2:
            spans[part] = "..".join(sorted(ends, key=versions.parse))
    return spans


def _release(loaded: str) -> str:
    """The version as an index lists it: conda-forge's 2.3.1 calls itself 2.3.1.post100."""
    return re.sub(r"(\.post\d+)?(\+.*)?$", "", loaded)


def wording(found: Bisection, part: str) -> str:
    if not found.flips:
        return f"no {PART_NAMES[part]} version is to blame: {found.why_not}"
    flip = found.flips[0]
    ends = [f"{each.outcome} on {each.name}" for each in (flip.before, flip.after)]
    remarks = [
        flip.untested and f"no answer from {', '.join(flip.untested)}",
        flip.blame and f"{PART_NAMES[flip.blame]} is to blame",
        not flip.confirmed and "fresh interpreters did not confirm it",
    ]
    said = "; ".join(each for each in remarks if isinstance(each, str))
    return ", ".join(ends) + (f" ({said})" if said else "")


def _rerun(cell: Cell, path: Path, runner: Runner, times: int) -> ChangedCell:
    case = next(each for each in runner.cases(path) if each.name == cell.id.function)
    job = Job(case, case.variant(cell.variant), MODES[cell.mode])
    outcomes = [runner.run(job).outcome for _ in range(times)]
    ran = sum(each.ran for each in outcomes)
    return ChangedCell(*cell.id, cell.signature, reruns=ran, passes=outcomes.count(Outcome.PASS))


def _answers(
    cell: Cell, path: Path, spans: dict[str, str], base: Environment, plan: NightPlan, say: Progress
) -> Iterator[str]:
    selector = Selector(cell.id.function, cell.variant, cell.mode)
    for part, span in spans.items():
        say(f"{cell.label}: bisecting {PART_NAMES[part]} {span}")
        try:
            rungs = versions_between(base, part, span, say)
            answer = bisect(BisectRequest(path, rungs, selector, settings=plan.settings), say)
        except UserError as error:
            yield f"{PART_NAMES[part]} {span} could not be searched: {' '.join(str(error).split())}"
            continue
        yield wording(answer, part)
        if answer.flips:
            return
