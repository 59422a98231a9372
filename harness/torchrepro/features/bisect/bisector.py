"""A bisect from start to end: the two ends, the search between them, and its confirmation."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torchrepro.features.bisect import blame, questions, results
from torchrepro.features.bisect.case_trials import CaseTrials
from torchrepro.features.bisect.command_trials import CommandTrials
from torchrepro.features.bisect.questions import (
    END_TRIES,
    FLAKY_TRIES,
    OutcomeQuestion,
    Question,
    TimeQuestion,
)
from torchrepro.features.bisect.results import Bisection, Flip, VersionResult
from torchrepro.features.bisect.trials import BisectRequest, Trials
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.changes import search
from torchrepro.model.changes.search import Likeness
from torchrepro.model.programs.commands import Command
from torchrepro.model.text import Progress
from torchrepro.shared.messages.outcomes import Outcome


def bisect(request: BisectRequest, say: Progress = lambda line: None) -> Bisection:
    subject = request.subject
    trials = (
        CommandTrials(request, subject, say)
        if isinstance(subject, Command)
        else CaseTrials(request, subject, say)
    )
    with contextlib.closing(trials):
        found = _Bisector(request, trials, say).run()
        trials.saved.discard()
        return found


class _Bisector:
    def __init__(self, request: BisectRequest, trials: Trials, say: Progress) -> None:
        self._request = request
        self._rungs = request.rungs
        self._trials = trials
        self._say = say
        self._command = str(request.subject) if isinstance(request.subject, Command) else None
        self._is_resumed = bool(trials.saved.seen)
        self._cells, self._source = trials.candidates()
        self._seen: dict[int, VersionResult] = {}
        self._flaky = False

    def run(self) -> Bisection:
        follow = self._scan if self._request.scan else self._search
        first: tuple[CellId, dict[int, VersionResult]] | None = None
        for cell_id, question in self._questions():
            self._seen = {}
            fresh = isinstance(question, OutcomeQuestion) and question.fresh
            title = results.title(cell_id, self._command)
            self._say(title + (", in fresh interpreters" if fresh else ""))
            if flips := follow(question):
                return self._result(cell_id, flips)
            if first is None or not any(each.cell for each in first[1].values()):
                first = (cell_id, self._seen)
        assert first
        cell_id, self._seen = first
        return self._result(cell_id, [])

    def _questions(self) -> Iterator[tuple[CellId, Question]]:
        """Each cell in turn, until one differs between the ends."""
        request, trials = self._request, self._trials
        for cell_id in self._cells:
            if request.slower:
                yield cell_id, self._time_question(cell_id, request.slower)
            else:
                yield cell_id, OutcomeQuestion(trials, cell_id, request.repeat or 1)
        if trials.forks and not request.slower and not request.scan:
            cell_id = self._cells[0]
            yield cell_id, OutcomeQuestion(trials, cell_id, request.repeat or 1, fresh=True)

    def _time_question(self, cell_id: CellId, ratio: float) -> TimeQuestion:
        """The quicker end is the one to measure against."""
        ends = [
            next((rung for rung in order if self._trials.see(rung, cell_id).cell), order[0])
            for order in (self._rungs, self._rungs[::-1])
        ]
        old, new = self._trials.race(ends[0], ends[1], cell_id)
        cell = questions.judged(new, old, ratio).cell
        sped_up = cell is not None and cell.outcome is Outcome.SLOW
        return TimeQuestion(self._trials, cell_id, ends[sped_up], ratio)

    def _look(self, question: Question, place: int) -> VersionResult:
        result = self._seen[place] = question.look(self._rungs[place])
        self._say(f"  {result.name}: {_describe(result)}")
        return result

    def _search(self, question: Question) -> list[Flip]:
        at_ends = question
        is_cheap = self._trials.forks and not self._request.repeat
        if isinstance(question, OutcomeQuestion) and is_cheap:
            at_ends = dataclasses.replace(question, tries=max(question.tries, END_TRIES))
        places = range(len(self._rungs))
        low = next((place for place in places if self._look(at_ends, place).cell), len(places))
        high = next((p for p in reversed(places[low + 1 :]) if self._look(at_ends, p).cell), None)
        if high is None or not self._kind(question, low, high):
            return []
        flaky = self._seen[low].is_flaky or self._seen[high].is_flaky
        if flaky and (careful := self._more_careful(question, fresh=False)):
            self._say("  it is flaky, so each version gets more tries")
            return self._search(careful)
        low, high = self._narrow(question, low, high)
        flip = self._flip(question, low, high)
        if not flip.confirmed and (careful := self._more_careful(question, fresh=True)):
            self._say("  that was not confirmed, so the search starts again with more care")
            self._seen = {}
            return self._search(careful)
        return [flip]

    def _narrow(self, question: Question, low: int, high: int) -> tuple[int, int]:
        old, new = self._seen[low].cell, self._seen[high].cell
        assert old and new
        low, high = search.narrow(
            low, high, lambda place: results.answer(self._look(question, place), old, new)
        )
        # The oldest version may fail for a reason of its own, such as a function that it lacks.
        between = range(low + 1, high) if old.outcome.failed and new.outcome.failed else ()
        passed = [place for place in between if self._kind(question, place, high) == "break"]
        return self._narrow(question, passed[-1], high) if passed else (low, high)

    def _more_careful(self, question: Question, *, fresh: bool) -> Question | None:
        if not isinstance(question, OutcomeQuestion):
            return None
        self._flaky |= not fresh
        careful = dataclasses.replace(
            question, tries=self._request.repeat or FLAKY_TRIES, fresh=question.fresh or fresh
        )
        return careful if careful != question else None

    def _scan(self, question: Question) -> list[Flip]:
        answered = [p for p in range(len(self._rungs)) if self._look(question, p).cell]
        return [
            self._flip(question, a, b) for a, b in pairwise(answered) if self._kind(question, a, b)
        ]

    def _kind(self, question: Question, low: int, high: int) -> str | None:
        old, new = self._seen[low].cell, self._seen[high].cell
        return question.kind(old, new) if old and new else None

    def _flip(self, question: Question, low: int, high: int) -> Flip:
        before, after = self._seen[low], self._seen[high]
        old, new = before.cell, after.cell
        assert old and new
        kind = question.kind(old, new) or "change"
        expected = {low: Likeness.OLD, high: Likeness.NEW}
        if kind == "break" and self._is_one_more_run_enough(question):
            del expected[low]
        names = " and ".join(self._rungs[place].name for place in expected)
        self._say(f"  confirming {names} in fresh interpreters")
        replies = {
            place: results.answer(question.look(self._rungs[place], confirming=True), old, new)
            for place in expected
        }
        flip = Flip(
            kind,
            results.side(before),
            results.side(after),
            untested=tuple(rung.name for rung in self._rungs[low + 1 : high]),
            confirmed=replies == expected,
            before_ran_once=low not in expected,
        )
        if self._command and not any(each.stack.gpu for each in (flip.before, flip.after)):
            return flip  # It never used a GPU, so cuDNN had no part in it.
        rungs = (self._rungs[low], self._rungs[high])
        return blame.assign(flip, rungs, (before, after), question, self._trials)

    def _is_one_more_run_enough(self, question: Question) -> bool:
        """Of two versions, a command runs on the newer first. Should that fail again after the
        older has passed, files left by an earlier run cannot be the cause.
        """
        is_first_look = isinstance(question, OutcomeQuestion) and question.tries == 1
        is_pair = len(self._rungs) == 2 and not self._request.repeat
        return bool(self._command) and is_pair and is_first_look and not self._is_resumed

    def _result(self, cell_id: CellId, flips: Sequence[Flip]) -> Bisection:
        seen = [self._seen[place] for place in sorted(self._seen)]
        why_not = None
        if not flips:
            why_not = "no version differs" if self._request.scan else "the two ends agree"
            cells = [each.cell for each in seen if each.cell]
            if any(results.hides(new, old) for old, new in pairwise(cells)):
                why_not = "the wrong values are no longer checked"
            if len(cells) < 2:
                why_not = "fewer than two versions gave an answer"
        if warning := results.order_warning(seen):
            self._say(f"warning: {warning}")
        return Bisection(
            *cell_id,
            source=self._source,
            flips=tuple(flips),
            tried=tuple((each.name, _describe(each)) for each in seen),
            untried=len(self._rungs) - len(seen),
            flaky=self._flaky or any(each.is_flaky for each in seen),
            why_not=why_not,
            warning=warning,
            command=self._command,
            also_changed=tuple(self._trials.also_changed(cell_id)),
            unanswered=tuple(each.name for each in seen if not each.cell),
        )


def _describe(result: VersionResult) -> str:
    cell = result.cell
    timed = cell and cell.message and cell.outcome in (Outcome.PASS, Outcome.SLOW)
    return f"{cell.outcome.value}: {cell.message}" if cell and timed else result.describe()
