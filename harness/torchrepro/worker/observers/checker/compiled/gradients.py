"""The gradients that the program's own backward pass takes through one call of a compiled function.

Hooks note what arrives at the call's results and what leaves for its inputs. Once the pass has
ended, the source's backward pass is played from its tape with the same upstream gradients.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.logs.check_log import COMPILED
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import isolation
from torchrepro.worker.observers.checker.compiled.rehearsal import Rehearsal
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.regions import graph_task

Edge = tuple[Any, int]
Report = Callable[[Callable[[], Judgement], "Passage"], None]

_RESULTS = "torchrepro_results"
"""A key of a node's metadata."""
_ROUNDING_OF_A_SUM = 0.05
"""Of a gradient in bfloat16, with much to spare."""


def edges_of(rehearsal: Rehearsal) -> dict[Edge, int]:
    """Before the call, which may change an input in place."""
    inputs = (each.original for each in rehearsal.sandbox.twins)
    return {(e.grad_fn, e.output_nr): id(e) for e in inputs if e.grad_fn is not None}


def note_a_hook(tensor: torch.Tensor, place: Callable[[], CallSite]) -> None:
    node: Any = tensor.grad_fn
    if node and (found := node.metadata.get(_RESULTS, {}).get(tensor.output_nr)):
        passage, name = found
        passage.hooks.setdefault(name, place())


class Passage:
    """It holds no node and no result, since their hooks hold it."""

    def __init__(self, rehearsal: Rehearsal, report: Report) -> None:
        self.hooks: dict[str, CallSite] = {}
        """Where the program has asked for the gradient of a result."""
        self.culprit: CallSite | None = None
        self._report = report
        self._source = replace(rehearsal.source(), views={}, until=sys.maxsize)
        self._upstream, self._totals = rehearsal.upstream, rehearsal.totals
        self._gradients, self._hooked = dict(rehearsal.gradients), rehearsal.hooked
        shared = (each.original for each in rehearsal.sandbox.twins if each.is_shared)
        self._versions = [(e, e._version) for e in shared if not e.is_inference()]
        self._is_set_alike = (
            rehearsal.state.settings() if rehearsal.has_python_in_backward else None
        )
        self._unset = [(name, marks, marks()) for name, marks in rehearsal.set_by_hooks]
        self._arrived: dict[str, torch.Tensor] = {}
        self._left: dict[int | str, torch.Tensor] = {}
        self._owed: Counter[int | str] = Counter()
        self._handles: list[Any] = []
        self._has_begun = False

    def follow(self, got: Mapping[str, Any], inputs: Mapping[Edge, int], born: int) -> bool:
        """`born` is autograd's count of nodes before the call. False if it cannot be followed."""
        results: dict[Edge, str] = {}
        for name in self._upstream:
            node = getattr(got.get(name), "grad_fn", None)
            if node is not None and (node, got[name].output_nr) not in inputs:
                if name in self._hooked and got[name]._backward_hooks:
                    return False  # The hook would act once in each run, and so twice on the tape.
                results.setdefault((node, got[name].output_nr), name)
        exits = self._exits(results, inputs, born)
        if not results or exits is None:
            return False
        names: dict[Any, dict[int, str]] = defaultdict(dict)
        for (node, at), name in results.items():
            names[node][at] = name
        for node, own in names.items():
            node.metadata[_RESULTS] = {at: (self, name) for at, name in own.items()}
            self._handles.append(node.register_prehook(nodes.hook(COMPILED, self._arrive, own)))
        for node, ends in exits.items():
            self._owed.update(ends.values())
            self._handles.append(node.register_hook(nodes.hook(COMPILED, self._leave, ends)))
        return True

    def _exits(
        self, results: Mapping[Edge, str], inputs: Mapping[Edge, int], born: int
    ) -> dict[Any, dict[int, int | str]] | None:
        """The edges of the call's nodes that lead to an input or to a result."""
        inner = list(dict.fromkeys(node for node, _ in results))
        seen, exits = set(inner), defaultdict(dict)  # type: ignore[var-annotated]
        for node in inner:
            if hasattr(node, "variable") or node._sequence_nr() < born:
                return None  # It leads to a tensor that the source did not get, such as a base.
            for at, (parent, number) in enumerate(node.next_functions):
                leaf = getattr(parent, "variable", None)
                end = inputs.get((parent, number)) if leaf is None else id(leaf)
                if end is not None and node.name().startswith("ToCopyBackward"):
                    self._gradients.pop(end, None)  # Autocast hands this copy to later lines too.
                if end in self._gradients or (parent, number) in results:
                    exits[node][at] = results.get((parent, number), end)
                if end is None and parent is not None and parent not in seen:
                    seen.add(parent)
                    inner.append(parent)
        return exits

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._source, self._unset = replace(self._source, memory={}), []
        self._arrived, self._left, self._versions, self._is_set_alike = {}, {}, [], None

    def _arrive(self, names: Mapping[int, str], gradients: Any) -> None:
        tracer = sys.modules.get("torch._dynamo.compiled_autograd")
        if graph_task() == -1 or getattr(tracer, "in_compiled_autograd_region", False):
            self._owed.clear()
            return
        if not self._has_begun:
            self._has_begun = True
            self._unset = [each for each in self._unset if each[1]() == each[2]]
            torch.autograd.Variable._execution_engine.queue_callback(
                nodes.hook(COMPILED, self._end)
            )
        with isolation.isolated():
            for at, name in names.items():
                if gradients[at] is not None:
                    self._arrived[name] = gradients[at].detach().clone()

    def _leave(self, ends: Mapping[int, int | str], gradients: Any, _: Any) -> None:
        with isolation.isolated():
            for at, end in ends.items():
                if self._has_begun and gradients[at] is not None:
                    self._owed[end] -= 1
                    self._left[end] = gradients[at].detach() + self._left.get(end, 0)

    def _end(self) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(self.release)
            is_as_it_was = all(each._version == version for each, version in self._versions)
            is_as_it_was &= not self._is_set_alike or self._is_set_alike()
            if is_as_it_was and self._handles:
                self._report(self._judge, self)

    def _judge(self) -> Judgement:
        is_whole = self._arrived.keys() == self._upstream.keys() and not any(self._owed.values())
        for name, marks, before in self._unset if is_whole else ():
            if marks() == before:
                detail = f"the backward pass does not set {name}, as a hook does in eager"
                return Judgement(Outcome.WRONG, detail=detail, relation=Relation.SOURCE)
        memory = dict(self._source.memory)
        upstream = {name: each - self._left.get(name, 0) for name, each in self._arrived.items()}
        for name, each in upstream.items():
            view = self._upstream[name]
            memory[view.slot] = each.to(memory[view.slot]).contiguous().view(-1)
        wanted = {
            f"the gradient of {name}": (view, self._left.get(key))
            for key, (name, view) in self._gradients.items()
            if not self._owed[key] and view and view.slot not in self._source.tape.drawn
        }
        missed = self.hooks.keys() & self._totals.keys() - self._hooked - self._left.keys()
        views = {**{k: v for k, (v, _) in wanted.items()}, **{k: self._totals[k] for k in missed}}
        given = {name: view.slot for name, view in self._upstream.items()}
        used = {given.pop(name) for name in upstream}
        idle = self._source.tape.fed_only_by(set(given.values()), used)
        source = replace(self._source, memory=memory, views=views, idle=idle)
        eager = source.play()
        for name in sorted(missed):
            seen = upstream.get(name, eager[name].new_zeros(()))
            if (eager[name] - seen).norm() > _ROUNDING_OF_A_SUM * eager[name].norm():
                self.culprit = self.hooks[name]
                detail = f"the function uses {name} itself, and that share passes the hook by"
                return Judgement(Outcome.WRONG, detail=detail, relation=Relation.HOOK)
        got = {
            name: torch.zeros_like(eager[name]) if own is None else own.to(eager[name].dtype)
            for name, (_, own) in wanted.items()
        }
        found = source.judge(got, eager)
        return replace(found, relation=found.relation or Relation.SOURCE) if found.faults else found
