"""The Python objects that a function has been lent, and what it has changed in them."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.worker.observers.checker.objects import (
    ABSENT,
    SEQUENCES,
    SIMPLE,
    Items,
    attributes_of,
    is_a,
    is_of_numpy,
    read,
)

_DEEPEST = 12


@dataclass
class Holder:
    """A container, a cell, a class, or the slots of an object."""

    owner: Any
    path: str
    before: Items
    lent: Items
    has_attributes: bool
    is_torchs: bool
    """Whether it is torch's own bookkeeping, which the compiler may keep in another way."""

    def name(self, key: Any) -> str:
        if isinstance(self.owner, types.CellType):
            return self.path
        if self.has_attributes or self.path.endswith(("._modules", "._parameters", "._buffers")):
            start = self.path if self.has_attributes else self.path.rpartition(".")[0]
            return f"{start}.{key}".lstrip(".")
        return f"{self.path}[{key!r}]" if is_a(key, SIMPLE) else f"{self.path}[...]"


Changes = list[tuple[Holder, list[Any]]]


class Holders:
    def __init__(self) -> None:
        self.names: set[str] = set()
        """All that the code of the user and of libraries has mentioned so far."""
        self._holders: dict[int, Holder] = {}
        self._met: dict[int, tuple[Any, Any, str]] = {}
        """By its id: each object, what stands for it, and its name."""

    def changes(self) -> Changes:
        """The keys that have other values than were lent, in each holder that has any."""
        found = []
        for holder in self._holders.values():
            now, lent = read(holder.owner), holder.lent
            keys = [k for k in {**lent, **now} if now.get(k, ABSENT) is not lent.get(k, ABSENT)]
            if holder.has_attributes:
                keys = [each for each in keys if each in self.names]
            if keys and not holder.is_torchs:
                found.append((holder, keys))
        return found

    def values_at(self, changes: Changes) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for holder, keys in changes:
            now = read(holder.owner)
            if not holder.has_attributes:
                found[f"len({holder.path})"] = len(now)
            for key in (each for each in keys if is_a(each, SIMPLE) and each in now):
                found.update(self.leaves(now[key], holder.name(key)))
        return found

    def leaves(self, value: Any, path: str, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
        """The tensors and simple values in it. An object from before the run gives its name."""
        if is_of_numpy(value):
            with contextlib.suppress(TypeError, ValueError):
                yield path, torch.from_numpy(value.copy()) if value.shape else value.item()
        elif is_a(value, (torch.Tensor, *SIMPLE)):
            yield path, value
        elif id(value) in self._holders or id(attributes_of(value)) in self._holders:
            yield path, f"<{self._met.get(id(value), (0, 0, 'a module'))[2]}>"
        elif depth and is_a(value, (tuple, set, frozenset, dict, *SEQUENCES)):
            items = read(value)
            yield f"len({path})", len(items)
            if is_a(value, (dict, set, frozenset)):
                keys = [each for each in items if is_a(each, SIMPLE)]
                yield f"the keys of {path}", tuple(keys) if is_a(value, dict) else frozenset(keys)
            for key in (each for each in items if is_a(each, SIMPLE)):
                yield from self.leaves(items[key], f"{path}[{key!r}]", depth - 1)
        elif depth and not (callable(value) or type(value).__module__.startswith("torch")):
            for key, each in {**(attributes_of(value) or {}), **read(value)}.items():
                yield from self.leaves(each, f"{path}.{key}", depth - 1)

    def settings(self) -> Callable[[], bool]:
        """The result says whether the simple values that the code has named are as they are now."""
        kept = []
        for each in self._holders.values():
            items = ((k, v) for k, v in read(each.owner).items() if is_a(v, SIMPLE))
            if own := [(k, v) for k, v in items if k in self.names or not each.has_attributes]:
                kept.append((each.owner, own))
        return lambda: all(
            all(now.get(key) is value for key, value in own)
            for now, own in ((read(owner), own) for owner, own in kept)
        )

    def holds_any(self, numbers: set[int]) -> bool:
        held = (e for each in self._holders.values() for item in each.before.items() for e in item)
        return any(type(each) is int and each in numbers for each in held)

    def since(self, earlier: Changes) -> list[tuple[str, Callable[[], Any]]]:
        """The holders that have changed only after those, each with a way to tell its content."""
        known = {id(holder) for holder, _ in earlier}
        later = ((each, keys) for each, keys in self.changes() if id(each) not in known)
        return [
            (each.name(keys[0]), functools.partial(_marks, each.owner, keys))
            for each, keys in later
        ]


def _marks(owner: Any, keys: list[Any]) -> Any:
    now = read(owner)
    return len(now), [id(now.get(each)) for each in keys]
