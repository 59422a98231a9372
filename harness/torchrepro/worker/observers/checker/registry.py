"""The distinct calls of one process, what is known of each, and the findings to look into."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs import check_log
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.backend import probe
from torchrepro.worker.observers.checker import deferred
from torchrepro.worker.ops import descriptions
from torchrepro.worker.ops.arguments import NotRecordable
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_MOST_LINES = 20
"""For one operator."""
_MOST_INVESTIGATED = 2
_MOST_FUNCTIONS = 100_000
_PASSING = (Reason.RAISED, Reason.NO_VALUES)
"""These say nothing of the call's next run."""

Values = Mapping[str, torch.Tensor]
Report = Callable[[LiveCall, Relation, str], None]
"""It takes the call, what that has broken, and a detail."""


@dataclass
class SeenCall:
    number: int
    operator: str
    level: Level
    call: Call | None
    is_checked: bool = False
    is_judged: bool = False
    is_faulty: bool = False
    is_declined: bool = False
    """No run of it can be judged."""
    is_draw: bool = False
    has_dropout: bool = False
    """Its function is judged in its place, with that off."""
    is_suspect: bool = False
    """It made NaN or Inf in a run that was not judged, so its next run is."""


class CallRegistry:
    def __init__(self, watch: Watch, *, save_tensors: bool) -> None:
        self.known: dict[Hashable, SeenCall] = {}
        self._watch = watch
        self.saves_tensors = save_tensors
        self._numbers = itertools.count()
        self._entries: dict[int, check_log.NewCall] = {}
        self._lines: dict[str, set[str]] = {}
        self._investigated: Counter[str] = Counter()
        self._inherited: set[int] = set()
        self._functions: dict[Hashable, Call | None] = {}
        self._met: set[int] = set()

    def add(
        self, key: Hashable, name: str, level: Level, place: CallSite, described: Call | str
    ) -> SeenCall:
        """`described` is any text that tells it from the others, if it is no `Call`."""
        call = None if isinstance(described, str) else described
        text = call.identity if call else f"{name} {described}"
        identity = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        known = self.known[key] = SeenCall(next(self._numbers), name, level, call)
        entry = check_log.NewCall(known.number, name, level, place, identity, call)
        self._entries[known.number] = entry
        self._watch.write(entry)
        if not self._watch.regions.is_resizing():
            self._watch.note_new_call()
        return known

    def know(self, key: Hashable, call: LiveCall, text: str | None = None) -> SeenCall:
        """An operator that has no description. `text` stands for a key that differs by process."""
        known = self.known.get(key)
        return known or self.add(key, call.name, Level.OPERATOR, call.place(), text or str(key))

    def described(self, call: LiveCall) -> Call | None:
        """A public function, before it runs: its operators cannot see autocast or grad mode."""
        given = (call.function, call.args, call.kwargs)
        try:
            key = descriptions.key(*given)
        except (NotRecordable, TypeError):
            return None
        if key not in self._functions and len(self._functions) < _MOST_FUNCTIONS:
            self._functions[key] = None
            with contextlib.suppress(NotRecordable):
                self._functions[key] = descriptions.describe(*given)
        return self._functions.get(key)

    def met(self, call: LiveCall) -> None:
        """Notes a function that has computed something."""
        if call.note is not None and id(call.note) not in self._met:
            self._met.add(id(call.note))
            self.note_call(call.note, call.place())

    def note_call(self, call: Call, place: CallSite, operators: tuple[str, ...] = ()) -> None:
        self._watch.write(check_log.Met(call, place, operators))
        self.note_device(call.device)

    def note_device(self, device: str) -> None:
        if device == "cuda":
            self._watch.write_once(_gpu())

    def identity(self, known: SeenCall) -> str:
        return self._entries[known.number].identity

    def decline(
        self, name: str, level: Level, refusal: Judgement, place: Callable[[], CallSite]
    ) -> None:
        """For a call that cannot even be described."""
        if (key := (name, refusal.unchecked)) not in self.known:
            self.judged(self.add(key, name, level, place(), str(refusal.unchecked)), refusal)

    def judged(self, known: SeenCall, judgement: Judgement) -> None:
        known.is_suspect = False
        known.is_faulty |= judgement.outcome.failed
        if judgement.reason and judgement.reason.is_waiver:
            self._watch.write(check_log.Waived(known.number, judgement.reason))
        known.is_judged |= judgement.reason not in _PASSING
        known.is_checked |= not judgement.unchecked
        self._watch.write_once(check_log.Judged(known.number, judgement.unchecked))

    def is_new_line(self, known: SeenCall, place: CallSite) -> bool:
        lines = self._lines.get(known.operator, ())
        if known.is_faulty and place.backward and not place.within:
            return False  # Its forward ran unseen, so this is only the line of `backward()`.
        return place.line not in lines and len(lines) < _MOST_LINES

    def fault_at(self, known: SeenCall, place: CallSite) -> tuple[str, str]:
        """The finding that a faulty run belongs to, even if its own line was one too many."""
        lines = self._lines[known.operator]
        return known.operator, place.line if place.line in lines else min(lines)

    def found(
        self,
        known: SeenCall,
        place: CallSite,
        judgement: Judgement,
        call: Call | None,
        function: Call | None = None,
    ) -> None:
        self._lines.setdefault(known.operator, set()).add(place.line)
        self.introduce(known)
        self._watch.write(
            check_log.Found(known.number, place, self._watch.step, judgement, call, function)
        )

    def introduce(self, known: SeenCall) -> None:
        """A forked child's log lacks the calls that it knows from its parent."""
        if known.number in self._inherited:
            self._inherited.remove(known.number)
            self._watch.write(self._entries[known.number])

    def forked(self) -> None:
        self._inherited = set(self._entries)

    def investigate_later(
        self,
        known: SeenCall,
        judgement: Judgement,
        call: Call,
        values: Values,
        function: Call | None = None,
    ) -> None:
        if self._investigated[known.operator] >= _MOST_INVESTIGATED:
            return
        self._investigated[known.operator] += 1
        first = Investigation(call, judgement, is_complete=False)
        self._watch.write(check_log.Investigated(known.number, first))
        has_room = deferred.has_room(self._watch.folder, list(values.values()))
        kept = deferred.on_the_host(values) if has_room else None
        self.defer(
            deferred.CallJob(known.number, call, judgement, kept, function, self.saves_tensors)
        )

    def investigate_graph_later(
        self, known: SeenCall, graph: Any, args: Sequence[Any], judgement: Judgement | None
    ) -> None:
        """With no `judgement`, it is yet to be judged."""
        job = deferred.graph_job(
            graph,
            args,
            number=known.number,
            judgement=judgement,
            place=self._entries[known.number].place,
            root=self._watch.settings.root,
            saves_tensors=self.saves_tensors,
        )
        is_kept = deferred.has_room(self._watch.folder, tensors_in(args)) and self.defer(job)
        if not (is_kept or judgement):
            self.judged(known, unchecked(Reason.TOO_LARGE))

    def defer(self, job: deferred.Job) -> bool:
        path = f"{self._watch.log.stem}-{next(self._numbers)}.job"
        if is_saved := deferred.save(job, path):
            self._watch.write(check_log.Deferred(path))
        return is_saved


@functools.cache
def _gpu() -> check_log.UsedGpu:
    return check_log.UsedGpu(torch.cuda.get_device_name(), probe.cudnn_version())
