"""Higher-order operators as plain Python. Each takes and gives flat sequences of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from torchrepro.worker.judge.oracles.formulas import flex

Body = Callable[..., Any]

_FOR_THE_COMPILER = "mutated_arg_indices"
_own_call: Any = vars(getattr(torch._ops, "HigherOrderOperator", object)).get("__call__")


def without_higher_order(module: fx.GraphModule) -> fx.GraphModule | None:
    """None if it holds one that has no plain form, or anything but the bodies of those."""
    graph, bodies = fx.Graph(), {}
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op == "get_attr":
            body = getattr(module, node.target, None)
            bodies[node.target] = isinstance(body, fx.GraphModule) and without_higher_order(body)
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            if (plain := _PLAIN.get(node.target.name())) is None:
                return None
            node.target = plain
            node.kwargs = {k: v for k, v in node.kwargs.items() if k != _FOR_THE_COMPILER}
        if node.op == "call_module" or not all(bodies.values()):
            return None
    return fx.GraphModule(bodies, graph)


def call_plainly(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In the place of a higher-order operator's own call, outside any graph."""
    if operator.name() == "custom_function_call":  # A Function under a transform is plain already.
        return _own_call(operator, *args, **kwargs)
    kwargs.pop(_FOR_THE_COMPILER, None)
    return _PLAIN[operator.name()](*args, **kwargs)


def _cond(is_true: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if is_true else if_false)(*operands)


def _while_loop(goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return tuple(each.clone() if isinstance(each, torch.Tensor) else each for each in carried)


def _map(body: Body, xs: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
    """Outside a graph, its body gives the program's own structure."""
    rows, shapes = zip(*(pytree.tree_flatten(body(*row, *others)) for row in zip(*xs)))
    return pytree.tree_unflatten(list(_stacked(rows)), shapes[0])


def _scan(body: Body, carried: Sequence[Any], xs: Sequence[Any], others: Sequence[Any]) -> Any:
    rows = []
    for row in zip(*xs):
        results = body(*carried, *row, *others)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return (*carried, *_stacked(rows))


def _associative_scan(combine: Body, xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    rows: list[Any] = []
    for row in zip(*xs):
        rows.append(combine(*rows[-1], *row, *additional_inputs) if rows else row)
    return _stacked(rows)


def _checkpoint(body: Body, *args: Any, **_: Any) -> Any:
    return body(*args)


def _stacked(rows: Sequence[Sequence[torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.stack, zip(*rows)))


_PLAIN: dict[str, Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "flex_attention": flex.attention,
    "invoke_subgraph": lambda body, _, *operands: body(*operands),
    "tag_activation_checkpoint": _checkpoint,
}
