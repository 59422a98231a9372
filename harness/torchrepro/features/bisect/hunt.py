"""A bisect from start to end: the two ends, the search between them, and its confirmation."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torchrepro.features.bisect import blame, findings, questions
from torchrepro.features.bisect.findings import Bisection, Flip, Sighting
from torchrepro.features.bisect.questions import (
    END_TRIES,
    FLAKY_TRIES,
    OutcomeQuestion,
    Question,
    TimeQuestion,
)
from torchrepro.features.bisect.trials import Key, Request, Trials
from torchrepro.model import search
from torchrepro.model.search import Answer
from torchrepro.protocol import Outcome
from torchrepro.services.environments import Progress


def bisect(request: Request, say: Progress = lambda line: None) -> Bisection:
    with contextlib.closing(Trials(request, say)) as trials:
        found = _Hunt(request, trials, say).run()
        trials.journal.discard()
        return found


class _Hunt:
    def __init__(self, request: Request, trials: Trials, say: Progress) -> None:
        self._request = request
        self._rungs = request.rungs
        self._trials = trials
        self._say = say
        self._keys, self._source = trials.candidates()
        self._seen: dict[int, Sighting] = {}
        self._flaky = False

    def run(self) -> Bisection:
        follow = self._scan if self._request.scan else self._search
        first: tuple[Key, dict[int, Sighting]] | None = None
        for key, question in self._questions():
            self._seen = {}
            fresh = isinstance(question, OutcomeQuestion) and question.fresh
            self._say(f"{key[0]}[{key[1]}-{key[2]}]" + (", in fresh interpreters" if fresh else ""))
            if flips := follow(question):
                return self._result(key, flips)
            if first is None or not any(each.cell for each in first[1].values()):
                first = (key, self._seen)
        assert first
        key, self._seen = first
        return self._result(key, [])

    def _questions(self) -> Iterator[tuple[Key, Question]]:
        """Each cell in turn, until one differs between the ends."""
        request, trials = self._request, self._trials
        for key in self._keys:
            if request.slower:
                yield key, self._time_question(key, request.slower)
            else:
                yield key, OutcomeQuestion(trials, key, request.repeat or 1)
        if not request.slower and not request.scan:
            # A fork can hide a heap bug.
            key = self._keys[0]
            yield key, OutcomeQuestion(trials, key, request.repeat or 1, fresh=True)

    def _time_question(self, key: Key, ratio: float) -> TimeQuestion:
        """The quicker end is the one to measure against."""
        ends = [
            next((rung for rung in order if self._trials.is_able(rung, key)), order[0])
            for order in (self._rungs, self._rungs[::-1])
        ]
        old, new = self._trials.race(ends[0], ends[1], key)
        cell = questions.judged(new, old, ratio).cell
        sped_up = cell is not None and cell.outcome is Outcome.SLOW
        return TimeQuestion(self._trials, key, ends[sped_up], ratio)

    def _look(self, question: Question, place: int) -> Sighting:
        sighting = self._seen[place] = question.look(self._rungs[place])
        self._say(f"  {sighting.name}: {_describe(sighting)}")
        return sighting

    def _search(self, question: Question) -> list[Flip]:
        at_ends = question
        if isinstance(question, OutcomeQuestion) and not self._request.repeat:
            at_ends = dataclasses.replace(question, tries=max(question.tries, END_TRIES))
        places = range(len(self._rungs))
        low = next((place for place in places if self._look(at_ends, place).cell), len(places))
        high = next((p for p in reversed(places[low + 1 :]) if self._look(at_ends, p).cell), None)
        if high is None or self._agree(low, high):
            return []
        flaky = self._seen[low].is_flaky or self._seen[high].is_flaky
        if flaky and (careful := self._more_careful(question, fresh=False)):
            self._say("  it is flaky, so each version gets more tries")
            return self._search(careful)
        old, new = self._seen[low].cell, self._seen[high].cell
        assert old and new
        low, high = search.narrow(
            low, high, lambda place: findings.answer(self._look(question, place), old, new)
        )
        flip = self._flip(question, low, high)
        if not flip.confirmed and (careful := self._more_careful(question, fresh=True)):
            self._say("  fresh interpreters disagree, so the search starts again in them")
            self._seen = {}
            return self._search(careful)
        return [flip]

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
        return [self._flip(question, a, b) for a, b in pairwise(answered) if not self._agree(a, b)]

    def _agree(self, one: int, other: int) -> bool:
        first, second = self._seen[one].cell, self._seen[other].cell
        assert first and second
        return findings.same_behaviour(first, second)

    def _flip(self, question: Question, low: int, high: int) -> Flip:
        before, after = self._seen[low], self._seen[high]
        old, new = before.cell, after.cell
        assert old and new
        self._say(f"  confirming {before.name} and {after.name} in fresh interpreters")
        replies = [
            findings.answer(question.look(self._rungs[place], confirming=True), old, new)
            for place in (low, high)
        ]
        flip = Flip(
            question.kind(old, new),
            findings.side(before),
            findings.side(after),
            untested=tuple(rung.name for rung in self._rungs[low + 1 : high]),
            confirmed=replies == [Answer.OLD, Answer.NEW],
        )
        rungs = (self._rungs[low], self._rungs[high])
        return blame.assign(flip, rungs, (before, after), question, self._trials)

    def _result(self, key: Key, flips: Sequence[Flip]) -> Bisection:
        seen = [self._seen[place] for place in sorted(self._seen)]
        why_not = None
        if not flips:
            why_not = "no version differs" if self._request.scan else "the two ends agree"
            if sum(each.cell is not None for each in seen) < 2:
                why_not = "fewer than two versions gave an answer"
        return Bisection(
            *key,
            source=self._source,
            flips=tuple(flips),
            tried=tuple((each.name, _describe(each)) for each in seen),
            untried=len(self._rungs) - len(seen),
            flaky=self._flaky or any(each.is_flaky for each in seen),
            why_not=why_not,
        )


def _describe(sighting: Sighting) -> str:
    cell = sighting.cell
    timed = cell and cell.message and cell.outcome in (Outcome.PASS, Outcome.SLOW)
    return f"{cell.outcome.value}: {cell.message}" if cell and timed else sighting.describe()
