"""A subject's reference, run again with simulated rounding. Each such run is made only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.noise import choices
from torchrepro.worker.judge.noise.choices import ChoiceReplayer, Choices
from torchrepro.worker.judge.references.reference import Reference
from torchrepro.worker.judge.subject import Perturbation, Subject

# Three perturbed runs show how large an output's errors are, and twelve how large each element's.
_FEW_LANES, _MANY_LANES = 4, 13
# In the units of `PerturbedRuns.work`, many lanes take a core about 0.2 s and a minute for these.
_MOST_WORK_FOR_MANY_AT_ONCE, _MOST_WORK_IN_MANY_LANES = 600_000, 200_000_000
_REPLAYED = "near ties were replayed in the reference"


class Measurements:
    """Each method gives None if the reference cannot be run so."""

    def __init__(self, subject: Subject, right: Reference) -> None:
        self.notes: list[str] = []
        self._subject, self._right = subject, right
        self._runs: dict[Hashable, Reference | None] = {}

    def lane_counts(self) -> list[int]:
        """How many lanes to measure with: at first, and then if that leaves a doubt."""
        work, most = self._right.work, self._subject.most_bytes // max(self._right.peak_bytes, 1)
        if most < _FEW_LANES:
            return [1]
        if most < _MANY_LANES or work > _MOST_WORK_IN_MANY_LANES:
            return [_FEW_LANES]
        return [_MANY_LANES] if work <= _MOST_WORK_FOR_MANY_AT_ONCE else [_FEW_LANES, _MANY_LANES]

    def replayed(self, lanes: int, is_trusted: bool, strength: float = 1.0) -> Reference | None:
        """With the subject's own choices at near ties."""
        replayer = None
        if self._right.has_choices:
            replayer = ChoiceReplayer(self._subject.rerun.choices, strength, is_trusted=is_trusted)
        found = self._perturbed(
            (lanes, strength, is_trusted), Perturbation(lanes, strength, replayer)
        )
        if replayer and replayer.has_changed_a_choice and _REPLAYED not in self.notes:
            self.notes.append(_REPLAYED)
        return found

    def free(self) -> Reference | None:
        """Each lane makes its own choices."""
        return self._perturbed("free", Perturbation(self.lane_counts()[-1]))

    def in_range(self) -> Reference | None:
        return self._perturbed("in range", Perturbation(overflows=True))

    def tipped(self, sign: int) -> Reference | None:
        """Every near tie at a jump falls to one side."""
        if self._right.work > _MOST_WORK_IN_MANY_LANES:
            return None
        lanes = min(self.lane_counts()[0], _FEW_LANES)
        return self._perturbed(sign, Perturbation(lanes, replayer=_Tipping(sign)))

    def own(self, lanes: int) -> Reference | None:
        return self._once("own", lambda: self._subject.own_perturbed(lanes))

    def _perturbed(self, key: Hashable, perturbation: Perturbation) -> Reference | None:
        return self._once(key, lambda: self._subject.perturbed(perturbation))

    def _once(self, key: Hashable, run: Callable[[], Reference | None]) -> Reference | None:
        if key not in self._runs:
            self._runs[key] = None
            try:
                self._runs[key] = run()
            except Exception as error:
                why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                self.notes.append(f"the allowance could not be measured ({why})")
        return self._runs[key]


class _Tipping(ChoiceReplayer):
    """Choices of other kinds are left alone, and still count among their results' ties."""

    def __init__(self, sign: int) -> None:
        super().__init__(Choices(), 1.0, is_trusted=True)
        self._sign = sign

    def decide(
        self, call: OpCall, lanes: list[OpCall], limit: float, run: choices.Run
    ) -> tuple[list[Any], float]:
        if not (names := choices.deciding_arguments(call)):
            return super().decide(call, lanes, limit, run)
        tipped = []
        for place, name in enumerate(names):  # The two sides of a comparison move apart.
            values = [each.arguments[name] for each in lanes]
            reach = self._nearness(values, limit) * (0.99 * self._sign * (-1) ** place)
            tipped.append(values[0] + reach)
        return self._jump(lanes, names, tipped, limit, run)
