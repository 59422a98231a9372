"""Which release to move to: one sentence, for a version or for what a `check` found.

The dashboard's advice.js applies the same rules, with the words and the tables from here. A test
holds the two equal on every published stack.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchrepro.model import text
from torchrepro.model.advisories.effects import (
    GAPS,
    HARMS,
    Column,
    Effect,
    MeasuredStack,
    MoveTable,
)
from torchrepro.model.advisories.records import release
from torchrepro.model.cells.modes import DEVICES
from torchrepro.model.changes.moves import VERDICTS
from torchrepro.model.errors import Exit
from torchrepro.shared.messages.stacks import Stack

MOVE, STAY, TOO_LITTLE = "move", "stay", "too little"
_LITTLE = "Too little was measured: "
_GAIN = "known fault{scope}, and fixes {fixes}."
SENTENCES = {
    "move": (MOVE, "Move to {to}: it brings no " + _GAIN),
    "unless": (
        MOVE,
        "Move to {to}, unless your program meets {hidden}, which check cannot recognise: "
        "it brings no other " + _GAIN,
    ),
    "harms": (
        STAY,
        "Stay on {on}: each newer measured release brings or changes a known fault{scope}.",
    ),
    "fix harms": (
        STAY,
        "Stay on {on}: each release that fixes a finding brings or changes a known fault{scope}.",
    ),
    "no fix": (STAY, "Stay on {on}: no newer release was seen to fix a finding of yours."),
    "no stack": (TOO_LITTLE, _LITTLE + "no run here has {on}."),
    "no newer": (TOO_LITTLE, _LITTLE + "nothing newer than {on} was run on {hardware}."),
    "unfinished": (TOO_LITTLE, _LITTLE + "your check has no verdict, so it may have missed calls."),
    "unexplained": (TOO_LITTLE, _LITTLE + "no known fault explains a finding of yours."),
    "unreached": (TOO_LITTLE, _LITTLE + "your program reaches no known fault."),
    "gaps": (TOO_LITTLE, _LITTLE + "{on} and {to} cannot be compared on {gaps}{scope}."),
}
SCOPES = {"check": " that your program reaches", "filters": " under these filters"}
FIXES = {
    "whole": "fixed in {release}",
    "part": "no release fixes all of it; {release} fixes a part",
    "none": "no release is known to fix it",
    "unexplained": "no known fault explains it, so nothing here says which release fixes it",
}
_BY_LETTER = {each.letter: each for each in Effect}


@dataclass(frozen=True)
class ReportedFinding:
    operator: str | None = None
    line: str | None = None
    advisory: str | None = None
    fixed_in: str | None = None
    workarounds: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckReport:
    """What the advice reads of `check --json`."""

    stack: Stack
    findings: tuple[ReportedFinding, ...]
    reached: tuple[str, ...]
    devices: tuple[str, ...] = ()
    accepted: tuple[ReportedFinding, ...] = ()
    status: int = Exit.OK
    compiled: bool = True

    @property
    def cases(self) -> set[str]:
        found = (each.advisory for each in (*self.findings, *self.accepted))
        return {*self.reached, *filter(None, found)}

    def bears_on(self, column: Column) -> bool:
        return column.device in (self.devices or DEVICES) and self.compiled >= column.compiled


@dataclass(frozen=True)
class WeighedMove:
    to: MeasuredStack
    status: Exit
    """As `compare` has it for the cells in view."""
    effects: Mapping[str, Effect]
    """Each case's worst, the silent cases first."""
    silent: frozenset[str]
    hidden: tuple[str, ...]
    """What it brings that a program may reach without `check` seeing so."""

    @property
    def verdict(self) -> str:
        return VERDICTS[self.status]

    def cases(self, *effects: Effect) -> list[str]:
        return [case for case, effect in self.effects.items() if effect in effects]


@dataclass(frozen=True)
class Advice:
    answer: str
    sentence: str
    on: MeasuredStack | None = None
    to: MeasuredStack | None = None
    moves: Sequence[WeighedMove] = ()


def advise(table: MoveTable, stack: Stack, check: CheckReport | None = None) -> Advice:
    """A stack with a cuDNN stands for a GPU's, and one without for a CPU's."""
    torch, cudnn = str(release(stack.torch)), stack.cudnn and str(release(stack.cudnn))
    has_gpu = bool(cudnn) or bool(check and "cuda" in check.devices)
    alike = [s for s in table.stacks if (s.torch, s.cudnn, s.has_gpu) == (torch, cudnn, has_gpu)]
    on = next((s for s in alike if has_gpu and s.hardware == stack.gpu), next(iter(alike), None))
    if on is None:
        name = f"torch {torch}" + (f" with cuDNN {cudnn}" if cudnn else "")
        return Advice(TOO_LITTLE, SENTENCES["no stack"][1].format(on=name))
    return advise_on(table, on, check)


def advise_on(table: MoveTable, on: MeasuredStack, check: CheckReport | None = None) -> Advice:
    stacks = {each.slug: each for each in table.stacks}
    moves = [_weigh(table, stacks[slug], letters, check) for slug, letters in on.moves.items()]
    key, move = _choose(moves, check)
    answer, sentence = SENTENCES[key]
    facts = {"on": on.label, "hardware": on.hardware, "scope": SCOPES["check"] if check else ""}
    if move:
        findings = check.findings if check else ()
        fixed = move.cases(Effect.FIXES)
        own = f"{sum(each.advisory in fixed for each in findings)} of your "
        gaps = move.cases(*GAPS)
        facts |= {
            "to": move.to.label,
            "fixes": own + text.counted(len(findings), "finding") if findings else str(len(fixed)),
            "hidden": " or ".join(move.hidden),
            "gaps": text.counted(len(gaps), "case") if gaps else "enough cases",
        }
    to = move.to if move and answer == MOVE else None
    return Advice(answer, sentence.format(**facts), on, to, moves)


def _weigh(
    table: MoveTable, to: MeasuredStack, letters: str, check: CheckReport | None
) -> WeighedMove:
    only = check.cases if check else None
    seen = [
        (column, _BY_LETTER[letter.lower()], letter.isupper())
        for column, letter in zip(table.columns, letters, strict=True)
        if not check or check.bears_on(column)
    ]
    in_view = [each for each in seen if only is None or each[0].case in only]
    statuses = {effect.status for _, effect, _ in in_view}
    is_sure = Exit.OK in statuses and Exit.UNKNOWN not in statuses and to.finished
    status = Exit.FAILED if Exit.FAILED in statuses else Exit.OK if is_sure else Exit.UNKNOWN
    # The worst is written last. A case that the table lacks was run on neither stack.
    worst = dict.fromkeys(only or (), (Effect.UNMEASURED, False))
    order = list(Effect)
    for column, effect, is_silent in sorted(in_view, key=lambda e: (-order.index(e[1]), e[2])):
        worst[column.case] = effect, is_silent
    silent = frozenset(case for case in worst if worst[case][1])
    hidden = {c.case for c, effect, _ in seen if effect is Effect.BRINGS and not c.is_recognisable}
    effects = {case: worst[case][0] for case in sorted(worst, key=lambda c: (c not in silent, c))}
    return WeighedMove(to, status, effects, silent, tuple(sorted(hidden)) if check else ())


def _choose(
    moves: Sequence[WeighedMove], check: CheckReport | None
) -> tuple[str, WeighedMove | None]:
    """With findings, only a move that fixes one is worth making."""
    findings = [each.advisory for each in check.findings] if check else []

    def count(move: WeighedMove, *effects: Effect) -> int:
        return sum(move.effects.get(case or "") in effects for case in findings)

    if not moves:
        return "no newer", None
    if check and check.status == Exit.UNKNOWN:
        return "unfinished", None
    if findings and not any(findings):
        return "unexplained", None
    if check and not check.cases:
        return "unreached", None
    hopeful = [each for each in moves if not findings or count(each, Effect.FIXES, *GAPS)]
    harmless = [each for each in hopeful if not each.cases(*HARMS)]
    if clear := [each for each in harmless if each.status is Exit.OK and not each.cases(*GAPS)]:
        best = max(clear, key=lambda each: (count(each, Effect.FIXES), not each.hidden))
        return "unless" if best.hidden else "move", best
    if harmless:
        return "gaps", min(harmless, key=lambda each: len(each.cases(*GAPS)))
    if not findings:
        return "harms", None
    return "fix harms" if any(count(each, Effect.FIXES) for each in moves) else "no fix", None


def fix_of(finding: ReportedFinding, moves: Iterable[WeighedMove]) -> str:
    """The oldest release that fixes it. Where the moves do not say, the check's own word stands."""
    if not finding.advisory:
        return FIXES["unexplained"]
    oldest = {each.effects.get(finding.advisory): each.to.label for each in moves}
    for effect, words in ((Effect.FIXES, "whole"), (Effect.FIXES_PART, "part")):
        if effect in oldest:
            return FIXES[words].format(release=oldest[effect])
    return FIXES["whole" if finding.fixed_in else "none"].format(release=finding.fixed_in)
