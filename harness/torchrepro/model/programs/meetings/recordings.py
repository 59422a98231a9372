"""The sketches of one run, by step and by process."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from torchrepro.model.programs.followed_runs import FollowedRun
from torchrepro.shared.logs.meeting_log import Compiled, LeftOut, Rounds, Sketch, Stage, Updated
from torchrepro.shared.operators.formats import FORMATS

Noted = tuple[int, Sketch]
"""With its process's number, which is its rank where there are ranks."""


@dataclass(frozen=True)
class Recording(FollowedRun):
    said: str = ""
    """The last line of its standard error."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What the other run calls its modules and parameters, where that differs."""

    def named_like(self, other: Recording) -> Recording:
        """A release may rename a parameter, which still starts with the same values."""
        own, theirs = ({e.name: e for _, e in run.at(0, Stage.START)} for run in (self, other))
        free: dict[object, list[str]] = defaultdict(list)
        for name in (each for each in theirs if each not in own):
            free[theirs[name].shape, theirs[name].values].append(name)
        names: dict[str, str] = {}
        for old in (each for each in own if each not in theirs):
            new = (free[own[old].shape, own[old].values] or [""]).pop(0)
            while old and new and old != new:
                names.setdefault(old, new)
                (old, _, last), (new, _, other_last) = old.rpartition("."), new.rpartition(".")
                new = new if last == other_last else ""
        return replace(self, names={**self.names, **names}) if names else self

    def _renamed(self, sketch: Sketch) -> Sketch:
        name, rest = sketch.name, ""
        while name and name not in self.names:
            name, dot, last = name.rpartition(".")
            rest = dot + last + rest
        return replace(sketch, name=self.names[name] + rest) if name else sketch

    @functools.cached_property
    def ranks(self) -> list[list[Sketch]]:
        ordered = sorted(self.processes, key=lambda each: (each.rank or 0, each.pid))
        found = [own for each in ordered if (own := each.all(Sketch))]
        return [list(map(self._renamed, each)) for each in found] if self.names else found

    @functools.cached_property
    def by_step(self) -> dict[int, list[Noted]]:
        found: dict[int, list[Noted]] = defaultdict(list)
        for rank, sketches in enumerate(self.ranks):
            for each in sketches:
                found[each.step].append((rank, each))
        return found

    def at(self, step: int, *stages: Stage) -> list[Noted]:
        return [each for each in self.by_step.get(step, ()) if each[1].stage in stages]

    @property
    def has_a_model(self) -> bool:
        return bool(self.at(0, Stage.START))

    @functools.cached_property
    def length(self) -> int:
        return max(self.by_step, default=-1) + 1

    @functools.cached_property
    def updates(self) -> dict[int, list[Updated]]:
        found: dict[int, list[Updated]] = {}
        for each in self.all(Updated):
            found.setdefault(each.step, []).append(each)
        return found

    @functools.cached_property
    def cut_steps(self) -> set[int]:
        return {each.step for each in self.all(LeftOut)}

    @functools.cached_property
    def is_compiled(self) -> bool:
        return bool(self.all(Compiled))

    @functools.cached_property
    def draws(self) -> bool:
        return any(each.generators for sketches in self.ranks for each in sketches)

    @functools.cached_property
    def format(self) -> str:
        """The coarsest that it was seen to work in."""
        seen = {e.dtype for own in self.ranks for e in own if e.stage is not Stage.DATA}
        return coarsest([*seen, *(each.format for each in self.all(Rounds))])


def coarsest(names: Iterable[str]) -> str:
    """A sketch itself is no finer than float32."""
    present = {*names, "float32"}
    return next(name for name in FORMATS if name in present)
