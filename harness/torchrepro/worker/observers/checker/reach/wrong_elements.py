"""Following a faulty call's wrong elements through the program, to see what they reach.

They are harmless only if each is masked or overwritten. Whatever cannot be followed is not.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.logs.check_log import Reach, Traced
from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import mismatch_report, verdict
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.observers.checker.reach import dependence
from torchrepro.worker.observers.checker.reach.dependence import Untraceable
from torchrepro.worker.tensors import masks, storages
from torchrepro.worker.tensors.plain import why_not_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

Fault = tuple[str, str]
"""The operator and the line of a finding."""
Arguments = Mapping[str, Any]

_IDLE_STEPS = 2
"""A result often lives until the next step replaces it. One that lives longer is being kept."""


@dataclass(eq=False)
class _Source:
    """A call whose results have wrong elements."""

    faults: frozenset[Fault]
    step: int
    is_backward: bool


@dataclass(frozen=True)
class _Marked:
    storage: StorageWeakRef
    marks: dependence.Marks
    source: _Source


class WrongElements:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._marked: dict[int, _Marked] = {}
        self._unread: set[_Source] = set()
        self._open: dict[Fault, int] = {}
        """Those that have reached nothing yet, with the step in which each was last seen."""
        self._settled: set[Fault] = set()
        self._not_padding: set[Fault] = set()
        self._past_a_loss: set[Fault] = set()
        self._kept: set[Fault] = set()
        self._unseen_runs = 0

    @property
    def are_followed(self) -> bool:
        return bool(self._marked)

    def needs_every_run(self, operator: str) -> bool:
        """For the rest of a step, so that the layers after the first are followed too."""
        return any(
            e == operator and step == self._watch.step for (e, _), step in self._open.items()
        )

    def begin(
        self, fault: Fault, given: Arguments, results: Named, verdicts: Sequence[OutputVerdict]
    ) -> None:
        """`given` are the arguments of a forward pass, among which may be a mask."""
        if fault in self._settled:
            return
        self._sweep()
        self._open[fault] = self._watch.step
        with self._tracing([fault]):
            found = []
            for each in (each for each in verdicts if each.verdict.fault):
                tensor = results[each.name]
                wrong, old = marks_in(each).to(tensor.device), self._storage_marks(tensor)
                if tensor.shape != wrong.shape:
                    raise Untraceable
                if not _is_padding(given, wrong):
                    self._not_padding.add(fault)
                found.append(dependence.of_a_fault(tensor, wrong, each.comparison.right, old))
            if not self._mark(found, frozenset([fault])):
                raise Untraceable

    def through(self, call: LiveCall, proceed: Proceed) -> Proceed:
        """The result runs an operator, and marks what depends on the marks of its inputs."""
        given = self._among(tensors_in((call.args, call.kwargs))) if self._marked else {}
        if not given:
            return proceed
        faults = _faults(given.values())
        with self._tracing(faults):
            bound = OpCall.bind(call.function, call.args, call.kwargs)
            traits = bound.traits
            is_reader = traits.gives_number or (traits.has_values and not traits.reads_only_shape)
            if not is_reader or (bound.kind in (Kind.VIEW, Kind.CONSTANT) and not bound.written):
                return proceed
            is_read = any(self._marks_of(each).any() for each in bound.tensors)
            if traits.gives_number:
                self._read_out(faults if is_read else ())
                return proceed
            if is_read and nodes.current() is None:
                self._settle_gradients(given.values())
            marks = {key: each.marks for key, each in given.items()}
            probes = dependence.Probes(bound, marks) if is_read else None
            return lambda: self._carried(proceed(), bound, list(given.values()), probes)
        return proceed

    def handed_out(self, call: LiveCall) -> None:
        """A function has answered with no tensor and no operator, as `tolist` and `numpy` do."""
        traits = traits_of(call.name)
        if traits.kind is not Kind.VIEW and not traits.reads_only_shape:
            self.arrive([call.args, call.kwargs], Reach.OUTPUT)

    def arrive(self, tensors: Iterable[Any], reach: Reach) -> None:
        for tensor in tensors_in(list(tensors)) if self._marked else ():
            faults = _faults(self._among([tensor]).values())
            with self._tracing(faults):
                if faults and self._marks_of(tensor).any():
                    self.settle(faults, reach)
        if reach is Reach.LOSS:
            self._past_a_loss.update(self._open)

    def settle(self, faults: Iterable[Fault], reach: Reach) -> None:
        for fault in set(faults) - self._settled:
            self._settled.add(fault)
            self._open.pop(fault, None)
            self._watch.write(Traced(*fault, reach))
        self._marked = {k: v for k, v in self._marked.items() if v.source.faults - self._settled}

    def next_step(self) -> None:
        self._sweep()
        self._settle_gradients(self._marked.values())
        for model in self._watch.models if self._marked else ():
            self.arrive([*model.parameters(), *model.buffers()], Reach.WEIGHTS)
        idle = [e for e in self._marked.values() if e.source.step + _IDLE_STEPS < self._watch.step]
        self._kept |= _faults(idle)
        self.settle(self._kept & self._not_padding, Reach.OUTPUT)

    def close(self) -> None:
        """A result that nothing read is an output, as is one that the program still holds."""
        self.next_step()
        self._kept |= _faults(self._marked.values())
        self._kept.update(fault for each in self._unread for fault in each.faults)
        padding = self._past_a_loss - self._not_padding
        self.settle(self._kept - padding, Reach.OUTPUT)
        self.settle(self._kept, Reach.PADDING)
        self.settle(list(self._open), Reach.NOTHING)

    def _read_out(self, faults: Iterable[Fault]) -> None:
        self._kept.update(faults)

    def _carried(
        self, returned: Any, call: OpCall, given: list[_Marked], probes: dependence.Probes | None
    ) -> Any:
        with self._tracing(faults := _faults(given)):
            results = [*tensors_in(returned), *call.written]
            if probes and not results:
                self.settle(faults, Reach.OUTPUT)
            is_carried = probes and self._mark(probes.dependent(returned), faults)
            # A test such as `isfinite` hides nothing, though its answer stays the same.
            if is_carried or any(each.is_floating_point() for each in results):
                self._unread.difference_update(each.source for each in given)
            if not call.floats:  # What it makes of indices is no result of the program's.
                self._unread -= {each.source for each in self._among(results).values()}
            for each in given:
                each.source.step = self._watch.step
        return returned

    def _mark(self, results: list[dependence.Dependent], faults: frozenset[Fault]) -> bool:
        """Whether any element is marked."""
        faults |= _faults(self._among([each.tensor for each in results]).values())
        source = _Source(faults, self._watch.step, nodes.current() is not None)
        for each in results:
            old = self._marked.pop(key := storages.identity(each.tensor), None)
            if marks := dependence.updated(old.marks if old else None, each):
                own = source if old is None or each.marks.any() else old.source
                self._marked[key] = _Marked(StorageWeakRef(storages.of(each.tensor)), marks, own)
                if own is source:  # Older marks live on in it.
                    self._unread = self._unread - {old and old.source} | {source}
        self._watch.note_new_call()  # So the rest of this step is shown.
        return source in self._unread

    def _settle_gradients(self, marked: Iterable[_Marked]) -> None:
        """Of marks that have outlived any backward pass that made them."""
        if left := [each for each in marked if each.source.is_backward]:
            gc.collect()  # A cycle that nobody can reach may be all that holds them.
            self.settle(_faults(e for e in left if not e.storage.expired()), Reach.GRADIENT)

    def _sweep(self) -> None:
        if self._watch.regions.unseen_runs != self._unseen_runs:
            self.settle(_faults(self._marked.values()), Reach.UNKNOWN)
        self._unseen_runs = self._watch.regions.unseen_runs
        self._marked = {k: v for k, v in self._marked.items() if not v.storage.expired()}

    def _among(self, tensors: Iterable[torch.Tensor]) -> dict[int, _Marked]:
        self._sweep()
        keys = (storages.identity(each) for each in tensors if _has_memory(each))
        return {key: self._marked[key] for key in keys if key in self._marked}

    def _marks_of(self, tensor: torch.Tensor) -> torch.Tensor:
        marks = self._storage_marks(tensor)
        return marks.of(tensor) if marks else torch.zeros((), dtype=torch.bool, device="cpu")

    def _storage_marks(self, tensor: torch.Tensor) -> dependence.Marks | None:
        marked = self._marked.get(storages.identity(tensor))
        return marked.marks if marked else None

    @contextlib.contextmanager
    def _tracing(self, faults: Iterable[Fault]) -> Iterator[None]:
        try:
            with isolation.isolated():
                yield
        except Exception:
            self.settle(faults, Reach.UNKNOWN)


def _has_memory(tensor: torch.Tensor) -> bool:
    return why_not_plain(tensor) is None and bool(torch._C._has_storage(tensor))


def _faults(marked: Iterable[_Marked]) -> frozenset[Fault]:
    return frozenset(fault for each in marked for fault in each.source.faults)


def marks_in(found: OutputVerdict) -> torch.Tensor:
    """All of it is, if the rest is still off without the elements that are plainly wrong."""
    comparison = found.comparison
    if found.detail or found.verdict.fault is FaultKind.SHAPE:
        raise Untraceable
    marks = mismatch_report.wrong_elements(found) != 0
    mended = torch.where(marks, comparison.right.to(comparison.got), comparison.got)
    return marks | bool(verdict.judge(replace(comparison, got=mended)).fault)


def _is_padding(arguments: Arguments, marks: torch.Tensor) -> bool:
    """Whether they all lie in rows of attention that have no key to attend to."""
    given = tensors_in([arguments.get(name) for name in masks.NAMES])
    if not given or "key_padding_mask" in arguments:  # A whole layer has its rows on another axis.
        return False
    is_hidden = masks.hidden(given[0]).to(marks.device)
    if arguments.get("is_causal"):
        is_hidden = is_hidden | is_hidden.new_ones(marks.shape[-2], is_hidden.shape[-1]).triu(1)
    return bool((is_hidden.all(-1, keepdim=True) | ~marks).all())
