"""Work that waits for a process of its own: it changes flags, compiles, and may crash.

The program's process only writes copies of the inputs to the scratch folder.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import fx

from torchrepro.shared.calls import patterns
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.logs.check_log import Found, Investigated, Judged
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.same_failure import Sameness, same_failure
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.references import placing
from torchrepro.worker.observers.checker import subgraphs
from torchrepro.worker.ops import descriptions, functions, judging, rebuilding, reducing
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import map_tensors, tensors_in
from torchrepro.worker.watch.places import Places

Values = Mapping[str, torch.Tensor]

_SHARE_OF_THE_DISK = 0.25
"""Of what is free. The program may need the rest."""


def has_room(folder: str, tensors: Sequence[torch.Tensor]) -> bool:
    size = sum(len(storages.span(each)) for each in tensors)
    is_in_memory = placing.fits(size // 16, placing.HOST)
    return is_in_memory and size <= shutil.disk_usage(folder).free * _SHARE_OF_THE_DISK


class Job(Protocol):
    def entries(self, path: str) -> Iterator[object]:
        """For the log of the process that left the job in `path`."""


def save(job: Job, path: str) -> bool:
    try:
        with isolation.isolated():
            torch.save(job, path)
    except Exception:  # The disk is full after all, or a graph holds what cannot be pickled.
        with contextlib.suppress(OSError):
            os.remove(path)
        return False
    return True


@dataclass(frozen=True)
class CallJob:
    """Looking into a faulty call."""

    number: int
    call: Call
    judgement: Judgement
    values: Values | None
    function: Call | None
    """The public function that made it. Its case reads better, and runs on other releases too."""
    saves_tensors: bool

    def entries(self, path: str) -> Iterator[object]:
        investigate = functools.partial(
            reducing.investigate,
            first_passes=[patterns.use_ordinary_values],
            has_patterns=not self.saves_tensors,
        )
        found = investigate(self.function) if self.function else None
        if found is None or not same_failure(self.judgement, found.judgement, Sameness.RELATED):
            found = investigate(self.call, values=self.values)
        if not found.judgement.outcome.failed:
            is_tried = bool(self.values) and found.judgement.shows_no_fault
            found = Investigation(self.call, self.judgement, is_complete=is_tried)
        yield _investigated(self.number, found, self.values if self.saves_tensors else None, path)
        if found.reproduces and not found.call.is_overload and _returns_one(found.call):
            call = replace(found.call, returns_one=True)
            yield Investigated(self.number, replace(found, call=call))


def _returns_one(call: Call) -> bool:
    with contextlib.suppress(Exception):
        live = rebuilding.rebuild(call).live
        return isinstance(live.function(*live.args, **live.kwargs), torch.Tensor)
    return False


def _investigated(number: int, found: Investigation, values: Values | None, path: str) -> Any:
    if not values or found.reproduces:
        return Investigated(number, found)
    torch.save(dict(values), f"{path}.pt")
    return Investigated(number, found, f"{path}.pt")


@dataclass(frozen=True)
class _Node:
    """Of a graph. torch's own way to pickle a graph traces it anew, and loses the user's lines."""

    op: str
    name: str
    target: Any
    arguments: Any
    meta: dict[str, Any]


@dataclass(frozen=True)
class _Named:
    name: str


@dataclass(frozen=True)
class GraphJob:
    """Finding the faulty stretch of a graph. With no `judgement`, the graph is judged first."""

    number: int
    nodes: Sequence[_Node]
    args: Sequence[Any]
    wants_grad: bool
    autocast: str | None
    judgement: Judgement | None
    place: CallSite
    root: str
    saves_tensors: bool

    def entries(self, path: str) -> Iterator[object]:
        graph, judgement = _rebuilt(self.nodes), self.judgement
        if judgement is None:
            with self._as_it_was():
                judgement = _judge_compiled(graph, self.args)
            yield Judged(self.number, judgement.unchecked)
            if not judgement.outcome.failed:
                return
            yield Found(self.number, self.place, 0, judgement)
        with self._as_it_was():
            part = subgraphs.narrowed(graph, self.args, judgement, _judge_part)
            if part is None:
                return
            given: Any = (functions.defined_by(part.source), part.args, {})
            call = descriptions.describe(*given, with_values=True, source=part.source)
        call, values = replace(call, compiled=True), on_the_host(descriptions.tensors_of(*given))
        node = subgraphs.most_telling(part.nodes, graph)
        name, place = subgraphs.name_of(node), subgraphs.place_of(node, Places(self.root))
        first = Investigation(call, judgement, is_complete=False)
        yield Investigated(self.number, first, None, name, place)
        found = reducing.investigate(call, values=values, seconds=0)
        found = found if found.judgement.outcome.failed else Investigation(call, judgement)
        entry = _investigated(self.number, found, values if self.saves_tensors else None, path)
        yield replace(entry, operator=name, place=place)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        device = placing.device_among(tensors_in(self.args)).type
        dtype = getattr(torch, self.autocast or "bfloat16")
        autocast = torch.autocast(device, dtype, bool(self.autocast), cache_enabled=False)
        with torch.set_grad_enabled(self.wants_grad), autocast:
            yield


def on_the_host(values: Values) -> Values:
    with isolation.isolated():
        return {name: each.detach().to("cpu", copy=True) for name, each in values.items()}


def graph_job(graph: fx.GraphModule, args: Sequence[Any], **rest: Any) -> GraphJob:
    """It holds the program's own tensors, so it is to be saved at once."""
    device = placing.device_among(tensors_in(args)).type
    leaves = [map_tensors(lambda e: e.detach().requires_grad_(e.requires_grad), e) for e in args]
    nodes = [_described(each) for each in graph.graph.nodes]
    return GraphJob(
        nodes=nodes,
        args=leaves,
        wants_grad=torch.is_grad_enabled(),
        autocast=flags.autocast(device),
        **rest,
    )


def _described(node: fx.Node) -> _Node:
    target: Any = node.target
    if packet := getattr(target, "_qualified_op_name", None):  # Operators refuse to be pickled.
        target = _Named(packet.replace("::", "."))
    elif functions.is_overload(target) or _is_made_by_a_function(target):
        target = _Named(str(functions.path_of(target)))
    arguments = fx.node.map_arg((node.args, node.kwargs), lambda each: _Named(each.name))  # type: ignore[arg-type,return-value]
    layers = {k: (v[0], None) for k, v in (node.meta.get("nn_module_stack") or {}).items()}
    meta = {"stack_trace": node.meta.get("stack_trace"), "nn_module_stack": layers}
    return _Node(node.op, node.name, target, arguments, meta)


def _is_made_by_a_function(target: Any) -> bool:
    """As `max_pool2d` is, which pickle then cannot find by its name."""
    return "<locals>" in getattr(target, "__qualname__", "") and bool(functions.path_of(target))


def _rebuilt(nodes: Sequence[_Node]) -> fx.GraphModule:
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}
    for each in nodes:
        args, kwargs = fx.node.map_aggregate(
            each.arguments, lambda e: made[e.name] if isinstance(e, _Named) else e
        )
        is_named = isinstance(each.target, _Named)
        target = functions.resolve(each.target.name) if is_named else each.target
        made[each.name] = graph.create_node(each.op, target, args, dict(kwargs), each.name)
        made[each.name].meta.update(each.meta)
    return fx.GraphModule(torch.nn.Module(), graph)


def _judge_compiled(function: Any, args: Sequence[Any]) -> Judgement:
    compiled = torch.compile(function, dynamic=False)
    return judging.judge_whole(lambda *given: compiled(*given), args, {}, reference=function)


def _judge_part(part: subgraphs.Subgraph) -> Judgement:
    return _judge_compiled(functions.defined_by(part.source), part.args)
