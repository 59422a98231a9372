"""What the lead, the follower and a control each do at a point that all of them reach.

The follower takes over the lead's values wherever it has compared them. So each call starts from
the same bits on both stacks, and rounding never adds up from call to call or from step to step.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from dataclasses import dataclass, field, replace

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.codec import decode
from torchrepro.shared.logs.lockstep_log import (
    SUSPECTS_FILE,
    Divergence,
    LocatedCall,
    LockstepPlan,
    NoiseCheck,
    OutOfRoom,
    Part,
    Role,
    Suspects,
    Visit,
)
from torchrepro.shared.messages.outcomes import Fault
from torchrepro.worker.judge.compare import mismatch_report, precision
from torchrepro.worker.judge.subjects.meeting import measured_verdict, quick_verdict
from torchrepro.worker.observers.following import locations, store
from torchrepro.worker.observers.following.provenance import Provenance, Provenances
from torchrepro.worker.observers.following.store import Contents, Index, LeadRecord, Values
from torchrepro.worker.watch.watch import Watch

UNREPLAYED = -1
_FEWEST_STEPS = 2
"""An optimizer's state first acts in the second step."""
_BYTES_FOR_A_CALL = 1 << 14
"""A small call costs as much time as this many bytes do."""
_MOST_STORED = 32 << 30
_SPARE_DISK = 1 << 30
_END = "end"


@dataclass
class SyncPoint:
    key: str
    part: Part
    site: LocatedCall
    tensors: dict[str, torch.Tensor]
    decides: bool
    """Whether a difference counts. A library's inner values may differ, if its results do not."""
    is_own: bool = False
    """Whether the user's code sees these tensors, or they are a loss or weights."""
    draws: int | None = None
    """For a call's result, how many draws it made, or `UNREPLAYED`."""
    options: str = ""
    """For a call's result, its arguments that are no tensors."""
    before: str | None = None
    """For an update, the key of the point that held the same tensors before it."""
    is_read: bool = False
    """Whether a library takes these tensors' values out of torch."""


@dataclass
class SyncResult:
    agrees: bool
    """Whether the tensors are the lead's, once `theirs` is written into them."""
    theirs: dict[str, torch.Tensor] = field(default_factory=dict)


class Peer:
    def __init__(
        self, plan: LockstepPlan, name: str, provenances: Provenances, watch: Watch
    ) -> None:
        self._plan, self._provenances, self._watch = plan, provenances, watch
        self._name, stem = name, os.path.join(plan.folder, name)
        self._index, self._values = Index(stem + ".index"), Values(stem + ".values")
        self._taken, self._diverged = Index(stem + ".taken"), Values(stem + ".diverged")
        self._end = self._index.get(_END)
        self._asked = 0

    def meet(self, point: SyncPoint) -> SyncResult:
        raise NotImplementedError

    def exchange(self, key: str, own: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The lead's side of a draw or a free choice, if it made the same one."""
        if (entry := self._index.entry(key)) is None:
            return None
        return [self._values.get(each, own[0].device) for each in entry.tensors.values()]

    def noise(self, period: str, result_key: str | None) -> float:
        """The strength of the noise for an operator, which may be within a call."""
        return 0.0

    def has_ended(self) -> bool:
        """Asked before each call."""
        self._asked += 1
        if self._end is None:
            return False
        if self._end["is_between_steps"]:
            return bool(self._watch.step >= self._end["step"])
        return bool(self._asked > 2 * self._end["asked"])

    def _visit(self, point: SyncPoint, *, is_compared: bool) -> None:
        is_call = point.draws is not None
        # A data loader reads ahead by chance, and its batches are compared where they arrive.
        counts = torch.utils.data.get_worker_info() is None
        is_own, is_read = counts and point.is_own, counts and point.is_read
        if is_call or is_own or is_read:
            visit = Visit(self._name, point.key, point.site, is_compared, is_call, is_own, is_read)
            self._watch.write(visit)


class Lead(Peer):
    def __init__(
        self, plan: LockstepPlan, name: str, provenances: Provenances, watch: Watch
    ) -> None:
        super().__init__(plan, name, provenances, watch)
        self._room = min(_MOST_STORED, shutil.disk_usage(plan.folder).free // 2 - _SPARE_DISK)
        self._work = self._step = 0
        self._is_cut = False

    def meet(self, point: SyncPoint) -> SyncResult:
        own = point.tensors.values()
        provenance = self._provenances.of(own)
        entry = LeadRecord(
            {name: self._values.put(Contents(each)) for name, each in point.tensors.items()},
            provenance.precision,
            tuple(sorted(provenance.operators)),
            provenance.is_random,
            point.draws,
            point.options,
        )
        self._index.put(point.key, entry)
        for each in own:
            self._provenances.agreed(each)
            self._work += each.numel() * each.element_size()
        self._visit(point, is_compared=True)
        return SyncResult(True)

    def exchange(self, key: str, own: list[torch.Tensor]) -> list[torch.Tensor] | None:
        stored = {str(place): self._values.put(Contents(each)) for place, each in enumerate(own)}
        self._index.put(key, LeadRecord(stored))
        return own

    def has_ended(self) -> bool:
        self._asked += 1
        step = self._watch.step
        is_between_steps, self._step = step != self._step, step
        work, budget = self._work + self._asked * _BYTES_FOR_A_CALL, self._plan.budget_bytes
        is_spent = budget is not None and work > budget and step >= _FEWEST_STEPS
        if not self._is_cut and (self._values.size > self._room or (is_spent and is_between_steps)):
            self._is_cut = True
            end = {"step": step, "asked": self._asked, "is_between_steps": is_between_steps}
            self._index.put(_END, end)
            self._watch.write(OutOfRoom())
        return self._is_cut


class Follower(Peer):
    def meet(self, point: SyncPoint) -> SyncResult:
        entry = self._index.entry(point.key)
        met = SyncResult(entry is not None)
        is_compared = False
        for name, tensor in point.tensors.items():
            if entry and name in entry.tensors:
                met.agrees &= self._compare(point, entry, name, met)
                is_compared = True
            else:
                met.agrees = False
                if point.part is not Part.INPUT:
                    self._provenances.drifted(tensor, point.site)
        self._visit(point, is_compared=is_compared and (point.decides or point.is_read))
        return met

    def _compare(self, point: SyncPoint, entry: LeadRecord, name: str, met: SyncResult) -> bool:
        """Whether the tensor has the lead's values, or is to be given them."""
        tensor, contents = point.tensors[name], Contents(point.tensors[name])
        if not contents.equals(entry.tensors[name]):
            theirs = self._values.get(entry.tensors[name], tensor.device)
            provenance = self._provenances.of([tensor])
            coarsest = precision.coarsest([entry.precision, provenance.precision])
            before = self._before(point, name)
            kind = quick_verdict(tensor.detach(), theirs, coarsest, before).verdict.fault
            if kind and _is_random(point, entry, provenance):
                self._watch.not_seen(point.site.operator, Reason.OTHER_DRAWS)
            elif kind and point.decides:
                is_from_same_inputs = point.draws is not None
                divergence = Divergence(
                    self._name,
                    point.key,
                    name,
                    point.part,
                    point.site,
                    self._watch.step,
                    time.monotonic(),
                    Fault(name, kind),
                    self._diverged.put(contents),
                    coarsest,
                    None if is_from_same_inputs else provenance.origin,
                    tuple(sorted({*entry.operators, *provenance.operators})),
                    _other_options(entry.options, point.options),
                    is_of_a_call=is_from_same_inputs,
                )
                self._watch.write(divergence)
            elif kind:
                if point.is_read:
                    self._watch.not_seen(point.site.operator, Reason.READ_BY_LIBRARY)
                if point.part is not Part.INPUT:
                    self._provenances.drifted(tensor, point.site)
                return False
            if theirs.shape != tensor.shape or theirs.is_complex() != tensor.is_complex():
                self._provenances.drifted(tensor, point.site)
                return False
            met.theirs[name] = theirs
        self._taken.put(store.digest((point.key, name)))
        if point.draws is not None and point.decides:
            self._taken.put(point.key)
        if point.part is not Part.GRADIENT or name not in met.theirs:
            self._provenances.agreed(tensor)
        return True

    def _before(self, point: SyncPoint, name: str) -> torch.Tensor | None:
        entry = self._index.entry(point.before) if point.before else None
        if entry is None or name not in entry.tensors:
            return None
        return self._values.get(entry.tensors[name], point.tensors[name].device)


class Control(Peer):
    """It takes over the lead's values just where the follower did, so its noise adds up as far."""

    def __init__(
        self, plan: LockstepPlan, name: str, provenances: Provenances, watch: Watch
    ) -> None:
        super().__init__(plan, name, provenances, watch)
        with open(os.path.join(plan.folder, SUSPECTS_FILE)) as file:
            everyone = decode(Suspects, json.load(file)).divergences
        self._suspects = {each.id: each for each in everyone if each.process == self._name}
        self._keys = {each.key for each in self._suspects.values()}
        self._periods = {locations.period_of(key) for key in self._keys}
        self._has_all = len(self._suspects) == len(everyone)

    def meet(self, point: SyncPoint) -> SyncResult:
        met = SyncResult(True)
        if (entry := self._index.entry(point.key)) is None:
            return met
        for name in point.tensors.keys() & entry.tensors.keys():
            tensor, stored = point.tensors[name], entry.tensors[name]
            if suspect := self._suspects.pop((self._name, point.key, name), None):
                self._watch.write(self._noise_check(suspect, point, entry))
            is_taken = store.digest((point.key, name)) in self._taken
            if is_taken and tensor.shape == stored.shape and not Contents(tensor).equals(stored):
                met.theirs[name] = self._values.get(stored, tensor.device)
        return met

    def noise(self, period: str, result_key: str | None) -> float:
        is_settled = result_key and result_key in self._taken and result_key not in self._keys
        return self._plan.strength if period in self._periods and not is_settled else 0.0

    def has_ended(self) -> bool:
        return super().has_ended() or (self._has_all and not self._suspects)

    def _noise_check(self, suspect: Divergence, point: SyncPoint, entry: LeadRecord) -> NoiseCheck:
        if point.options != entry.options:  # The program gives this call other numbers each time.
            return NoiseCheck(suspect, False, Reason.UNREPEATABLE)
        again = point.tensors[suspect.name].detach()
        old = self._values.get(entry.tensors[suspect.name], again.device)
        if suspect.is_from_outside and not Contents(again).equals(entry.tensors[suspect.name]):
            return NoiseCheck(suspect, False, Reason.UNREPEATABLE)
        new = self._diverged.get(suspect.stored, again.device)
        found = measured_verdict(suspect.name, new, old, again, suspect.precision)
        if found is None:
            return NoiseCheck(suspect, False, Reason.UNREPEATABLE)
        if not found.verdict.fault:
            return NoiseCheck(suspect, False, found.unchecked.reason if found.unchecked else None)
        result = mismatch_report.result([found], None, checked=True)
        detail = result.errors[0].detail or ""
        return NoiseCheck(replace(suspect, fault=result.faults[0], detail=detail), True)


PEERS = {Role.LEAD: Lead, Role.FOLLOW: Follower, Role.CONTROL: Control}


def _is_random(point: SyncPoint, entry: LeadRecord, provenance: Provenance) -> bool:
    if point.draws is not None:
        if point.draws == UNREPLAYED or point.draws != entry.draws:
            return True
        if point.decides:
            return False
    return provenance.is_random or entry.is_random


def _other_options(old: str, new: str) -> str:
    return "" if old == new else f"its options are ({new}), and were ({old})"
