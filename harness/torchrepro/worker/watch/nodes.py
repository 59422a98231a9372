"""The autograd nodes that a call has made, and what the watch leaves on them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import guard

PLACE, NOTE, GRAPH = "torchrepro_place", "torchrepro_note", "torchrepro_graph"
"""Keys of a node's metadata."""
_MOST_NODES = 256
"""A recurrent layer without a fused kernel makes some for each step of its sequence."""

current = getattr(torch._C, "_current_autograd_node", lambda: None)
count = getattr(torch._C._autograd, "_get_sequence_nr", int)
"""How many nodes this thread has made."""


def hook(name: str, work: Callable[..., Any], *given: Any) -> Callable[..., Any]:
    """For a node. It runs under the guard, and the compiler leaves it alone."""

    def run(*gradients: Any) -> Any:
        return guard.attempt(name, work, *given, *gradients)

    return torch._dynamo.disable(run) if "torch._dynamo" in sys.modules else run


def of(value: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        try:
            return [each.grad_fn for each in tensors_in(value)]
        except RuntimeError:  # A view of a changed base may refuse to give its node.
            return []


def made(result: Any, earlier: Sequence[Any]) -> Iterator[Any]:
    """One for a kernel, and more for a composite. `earlier` are those of the call's arguments."""
    seen = {None, *earlier}
    nodes = of(result)
    for node in nodes:
        if node not in seen and not hasattr(node, "variable") and PLACE not in node.metadata:
            seen.add(node)
            yield node
            if len(seen) < _MOST_NODES + len(earlier):
                nodes += [parent for parent, _ in node.next_functions]


def after_backward(callback: Callable[[], Any]) -> None:
    """Asked during a backward pass, for its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
