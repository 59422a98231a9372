"""The distinct calls of one process, what is known of each, and the findings to look into."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.logs import check_log
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.backend import probe
from torchrepro.worker.ops import descriptions, reducing
from torchrepro.worker.ops.arguments import NotRecordable
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_MOST_LINES = 20
"""For one operator."""
_MOST_INVESTIGATED = 2
_MOST_FUNCTIONS = 100_000
_MOST_KEPT_BYTES = 2 << 30
_INVESTIGATING_S = 240.0

Values = Mapping[str, torch.Tensor]


@dataclass
class SeenCall:
    number: int
    operator: str
    call: Call | None
    is_checked: bool = False
    is_judged: bool = False
    is_faulty: bool = False
    is_declined: bool = False
    """No run of it can be judged."""
    is_suspect: bool = False
    """It made NaN or Inf in a run that was not judged, so its next run is."""


class CallRegistry:
    def __init__(self, watch: Watch, *, save_tensors: bool) -> None:
        self.known: dict[Hashable, SeenCall] = {}
        self._watch = watch
        self._save_tensors = save_tensors
        self._numbers = itertools.count()
        self._entries: dict[int, check_log.NewCall] = {}
        self._lines: dict[str, set[str]] = {}
        self._later: list[Callable[[], None]] = []
        self._investigated: Counter[str] = Counter()
        self._kept_bytes = 0
        self._inherited: set[int] = set()
        self._functions: dict[Hashable, Call | None] = {}
        self._met: set[int] = set()
        self._return_many: set[str] = set()

    def add(
        self, key: Hashable, name: str, level: Level, place: CallSite, described: Call | str
    ) -> SeenCall:
        """`described` is any text that tells it from the others, if it is no `Call`."""
        call = None if isinstance(described, str) else described
        text = call.identity if call else f"{name} {described}"
        identity = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        known = self.known[key] = SeenCall(next(self._numbers), name, call)
        entry = check_log.NewCall(known.number, name, level, place, identity, call)
        self._entries[known.number] = entry
        self._watch.write(entry)
        self._watch.note_new_call()
        return known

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

    def met(self, call: LiveCall, result: object = None) -> None:
        """Notes a function that has computed something."""
        if call.note is not None and id(call.note) not in self._met:
            self._met.add(id(call.note))
            self.note_call(call.note, call.place())
            if not isinstance(result, torch.Tensor):
                self._return_many.add(call.note.operator)

    def note_call(self, call: Call, place: CallSite, operators: tuple[str, ...] = ()) -> None:
        self._watch.write(check_log.Met(call, place, operators))
        if call.device == "cuda":
            self._watch.write_once(_gpu())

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
        if not (known.is_judged if judgement.unchecked else known.is_checked):
            known.is_judged, known.is_checked = True, not judgement.unchecked
            self._watch.write(check_log.Judged(known.number, judgement.unchecked))

    def is_new_line(self, known: SeenCall, place: CallSite) -> bool:
        lines = self._lines.get(known.operator, ())
        return place.line not in lines and len(lines) < _MOST_LINES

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
        self._later.clear()

    def investigate_later(
        self,
        known: SeenCall,
        judgement: Judgement,
        call: Call,
        values: Callable[[], Values],
        function: Call | None = None,
    ) -> None:
        """Shrinking runs a faulty kernel on other shapes, which might crash the program."""
        if self._investigated[known.operator] >= _MOST_INVESTIGATED:
            return
        self._investigated[known.operator] += 1
        self._watch.write(check_log.Investigated(known.number, Investigation(call, judgement)))
        size = sum(each.count for each in call.tensors.values()) * 4
        kept = None
        if self._kept_bytes + size <= _MOST_KEPT_BYTES:
            self._kept_bytes += size
            kept = {name: each.detach().to("cpu", copy=True) for name, each in values().items()}

        def investigate() -> None:
            # A case of the public function reads better, and runs on other releases too.
            result = reducing.investigate(self._as_it_returned(function)) if function else None
            if result is None or not result.reproduces:
                own = call if call.is_overload else self._as_it_returned(call)
                result = reducing.investigate(own, values=kept)
            if not result.judgement.outcome.failed:
                return
            saved = self.saved(known, result, kept)
            self._watch.write(check_log.Investigated(known.number, result, saved))

        self.later(investigate)

    def _as_it_returned(self, function: Call) -> Call:
        """Of a call that was described before it had returned."""
        return replace(function, returns_one=function.operator not in self._return_many)

    def saved(self, known: SeenCall, result: Investigation, values: Values | None) -> str | None:
        if not (self._save_tensors and values and not result.reproduces):
            return None
        path = f"{self._watch.log.stem}-{known.number}.pt"
        torch.save(dict(values), path)
        return path

    def later(self, work: Callable[[], None]) -> None:
        self._later.append(work)

    def finish(self) -> None:
        deadline = time.monotonic() + _INVESTIGATING_S
        while self._later and time.monotonic() < deadline:
            self._later.pop(0)()


@functools.cache
def _gpu() -> check_log.UsedGpu:
    return check_log.UsedGpu(torch.cuda.get_device_name(), probe.cudnn_version())
