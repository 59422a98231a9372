"""Meeting the gradient of each tensor that a followed call read, as the backward pass makes it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

import torch

from torchrepro.shared.logs.lockstep_log import LocatedCall

_MARK = "torchrepro"


@dataclass
class Readers:
    """The calls that read one tensor. Its gradient is the sum of theirs."""

    site: LocatedCall
    name: str
    """The first of them, whose backward formula runs last, and its name for the tensor."""
    is_leaf: bool
    is_own: bool
    keys: list[str] = field(default_factory=list)


class Edge(NamedTuple):
    """A tensor's place in the graph, taken before a call can change the tensor in place."""

    tensor: torch.Tensor
    node: Any
    number: int

    @classmethod
    def all_of(cls, tensors: Mapping[str, torch.Tensor]) -> dict[str, Edge]:
        found = {}
        for name, each in tensors.items():
            with contextlib.suppress(RuntimeError):  # A view of a changed base may have no node.
                if each.requires_grad:
                    found[name] = cls(each, each.grad_fn, each.output_nr)
        return found


Meet = Callable[[Readers, torch.Tensor], Optional[torch.Tensor]]


class Gradients:
    def __init__(self, meet: Meet) -> None:
        """`meet` may return a gradient to go on with."""
        self._meet = meet
        self._leaves: dict[int, tuple[torch.Tensor, Readers, Any]] = {}

    def read(self, edge: Edge, key: str, site: LocatedCall, name: str, *, is_own: bool) -> None:
        first = Readers(site, name, edge.node is None, is_own)
        readers = self._of_leaf(edge, first) if edge.node is None else self._of_result(edge, first)
        readers.keys.append(f"{key} {name}")

    def forget_leaves(self) -> None:
        """Weights outlive a step's graph, and have other readers in the next."""
        for _, _, hook in self._leaves.values():
            hook.remove()
        self._leaves.clear()

    def _of_leaf(self, edge: Edge, first: Readers) -> Readers:
        def hook(gradient: torch.Tensor) -> torch.Tensor | None:
            return self._meet(first, gradient)

        if id(edge.tensor) not in self._leaves:
            hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
            self._leaves[id(edge.tensor)] = (edge.tensor, first, edge.tensor.register_hook(hook))
        return self._leaves[id(edge.tensor)][1]

    def _of_result(self, edge: Edge, first: Readers) -> Readers:
        is_new = _MARK not in edge.node.metadata
        by_number: dict[int, Readers] = edge.node.metadata.setdefault(_MARK, {})

        def hook(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
            others = {n: self._meet(readers, gradients[n]) for n, readers in by_number.items()}
            if all(each is None for each in others.values()):
                return None
            return tuple(e if others.get(n) is None else others[n] for n, e in enumerate(gradients))

        if is_new:
            edge.node.register_prehook(hook)
        return by_number.setdefault(edge.number, first)
