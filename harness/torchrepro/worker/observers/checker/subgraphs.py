"""Stretches of a compiled graph as functions of their own, and the search for the faulty one."""

from __future__ import annotations

import collections
import copy
import inspect
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.reduce import Reducer, trim_ends
from torchrepro.shared.same_failure import Sameness
from torchrepro.worker.ops.functions import short_name
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.places import Places

_CALLS = ("call_function", "call_method")
_CHECKPOINT = "tag_activation_checkpoint"
_PURE_PACKAGES = ("torch", "einops")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_NARROWING_S = 150.0


@dataclass(frozen=True)
class Subgraph:
    nodes: Sequence[fx.Node]
    source: str
    """Of a function that needs only `torch`."""
    args: Sequence[Any]


def is_self_contained(module: fx.GraphModule) -> bool:
    """Before torch 2.5 a graph holds the model's own layers, which another run would update."""
    return all(node.op not in ("call_module", "get_attr") for node in module.graph.nodes)


def has_foreign_operator(
    module: fx.GraphModule, but: Callable[[Any], bool] = lambda _: False
) -> bool:
    """A collective or a custom operator may do more than compute, so it must run only once."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return any(
        _is_foreign(node) and not but(node.target) for graph in graphs for node in graph.nodes
    )


def _is_foreign(node: fx.Node) -> bool:
    """A DTensor's methods hide collectives, and an `allow_in_graph` function anything."""
    if hasattr(node.meta.get("example_value"), "device_mesh"):
        return True
    if inspect.isfunction(node.target):
        return node.target.__module__.partition(".")[0] not in _PURE_PACKAGES
    packet = getattr(node.target, "overloadpacket", node.target)
    name = getattr(packet, "__dict__", {}).get("_qualified_op_name")
    return name is not None and not name.startswith(("aten::", "prims::", "profiler::"))


def without_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Each checkpoint gives way to the operators of its body."""
    if _CHECKPOINT not in names(module):
        return module
    graph = fx.Graph()

    def copied(part: Any, given: Sequence[Any]) -> Any:
        *nodes, output = part.graph.nodes
        made: dict[fx.Node, Any] = dict(zip(nodes, given))
        for node in nodes[len(given) :]:
            first: Any = node.args[0] if node.args else None
            if node.op == "get_attr" and {*map(name_of, node.users)} == {_CHECKPOINT}:
                made[node] = getattr(part, node.target)
            elif name_of(node) == _CHECKPOINT:
                made[node] = copied(
                    made[first], [*fx.node.map_arg(node.args[1:], made.__getitem__)]
                )
            elif name_of(node) == "getitem" and isinstance(made.get(first), (tuple, list)):
                made[node] = made[first][node.args[1]]
            else:
                made[node] = graph.node_copy(node, made.__getitem__)
        return fx.node.map_arg(output.args[0], made.__getitem__)

    graph.output(copied(module, ()))
    try:
        return fx.GraphModule(module, graph)
    except AttributeError:  # A body has attributes of its own.
        return module


def without_dropout(module: fx.GraphModule) -> fx.GraphModule | None:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    has_dropout = False
    for node in graph.nodes:
        at, name = traits_of(name_of(node)).dropout or (None, "")
        if at is not None and node.op == "call_function":
            has_dropout = True
            node.update_arg(at, 0.0) if at < len(node.args) else node.update_kwarg(name, 0.0)
    return fx.GraphModule(module, graph) if has_dropout else None


def narrowed(
    module: fx.GraphModule,
    args: Sequence[Any],
    failure: Judgement,
    judge: Callable[[Subgraph], Judgement],
) -> Subgraph | None:
    """The shortest stretch found that fails when compiled alone, on the values of an eager run."""

    def run(stretch: range) -> Judgement:
        found = _subgraph(module, args, stretch)
        return judge(found) if found else Judgement(Outcome.INCONCLUSIVE)

    # Later operators can magnify an error, so that of the faulty stretch may be far smaller.
    reducer = Reducer(range(len(_calls(module))), failure, run, Sameness.RELATED, _NARROWING_S)
    trim_ends(reducer)
    return _subgraph(module, args, reducer.best)


def most_telling(part: Sequence[fx.Node], module: fx.GraphModule) -> fx.Node:
    """The part's operator that is rarest in the graph, as the common ones are right elsewhere."""
    counts = collections.Counter(map(name_of, _calls(module)))
    return min(reversed(part), key=lambda e: (name_of(e) == "getitem", counts[name_of(e)]))


def names(module: fx.GraphModule) -> tuple[str, ...]:
    return tuple(sorted(set(map(name_of, _calls(module)))))


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else short_name(node.target)


def lines_of(node: fx.Node) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def place_of(node: fx.Node, places: Places) -> CallSite | None:
    lines = lines_of(node)
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    module = re.sub(r"^[LG]\['\w+'\]|_modules\['|'\]", "", paths[-1]).strip(".") if paths else ""
    return places.of(reversed(lines), module or None)


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op in _CALLS]


def _subgraph(module: fx.GraphModule, args: Sequence[Any], stretch: range) -> Subgraph | None:
    calls = _calls(module)
    before, nodes = calls[: stretch.start], calls[stretch.start : stretch.stop]
    if not (_closes_its_contexts(before) and _closes_its_contexts(nodes)):
        return None
    own = set(nodes)
    given = list({e: None for node in nodes for e in node.all_input_nodes if e not in own})
    graph = fx.Graph()
    copies = {node: graph.placeholder(_short(node.name)) for node in given}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in nodes if set(node.users) - own))
    for node in graph.nodes:
        node.target = node.name if node.op == "placeholder" else node.target
    values = _values(module, args, before)
    return Subgraph(nodes, _source(graph), [_leaves(values[node]) for node in given])


def _closes_its_contexts(nodes: Sequence[fx.Node]) -> bool:
    names = collections.Counter(map(name_of, nodes))
    is_paired = names["_enter_autocast"] == names["_exit_autocast"]
    return is_paired and names["_set_grad_enabled"] % 2 == 0


def _values(module: fx.GraphModule, args: Sequence[Any], nodes: Sequence[fx.Node]) -> Any:
    interpreter = fx.Interpreter(module)
    copies = copy.deepcopy([e.detach() if isinstance(e, torch.Tensor) else e for e in args])
    for each, given in zip(copies, args):
        if isinstance(each, torch.Tensor):
            each.requires_grad_(given.requires_grad)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    interpreter.env = dict(zip(placeholders, copies))
    for node in nodes:
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env


def _leaves(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    return [_leaves(each) for each in value] if tensors_in(value) else value


def _short(name: str) -> str:
    """`l_self_modules_fc_parameters_weight_` is `fc_weight`."""
    words = re.sub(r"^[lg]_|self_|modules_|parameters_|buffers_", "", name).strip("_")
    return words if words[:1].isalpha() else f"x{words}"


def _source(graph: fx.Graph) -> str:
    code = graph.python_code("self")
    text = code.src[code.src.index("def forward(") :].strip()
    head, _, body = re.sub(r"; +[\w =]+ = None$", "", text, flags=re.MULTILINE).partition("\n")
    used = [(k, v) for k, v in code.globals.items() if re.search(rf"(?<![.\w]){k}\b(?! =)", body)]
    needs = [_definition(name, value) for name, value in used if value is not torch]
    head = re.sub(r"forward\(self,? ?", "region(", head)
    return "\n".join([head, *(textwrap.indent(each, "    ") for each in needs), body]) + "\n"


def _definition(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f'{name} = float("{"nan" if math.isnan(value) else value}")'
    if not hasattr(value, "__module__"):
        return f"import {value.__name__} as {name}"
    return f"from {value.__module__} import {value.__name__} as {name}"
