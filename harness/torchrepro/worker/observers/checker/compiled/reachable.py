"""All the Python state that a function can reach, lent to it for one run and then put back.

For that run each tensor in it gives way to a twin, and whatever could not be put back, such as an
iterator or a file, to a tripwire.
"""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import random
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torchrepro.worker.observers.checker import objects
from torchrepro.worker.observers.checker.compiled.holders import Holder, Holders
from torchrepro.worker.observers.checker.objects import (
    SEQUENCES,
    SIMPLE,
    attributes_of,
    is_a,
    is_of_numpy,
    read,
)
from torchrepro.worker.watch import places
from torchrepro.worker.watch.callers import PACKAGE

_CLOSED = ("torch._", "torch.fx.graph", "typing", "torchrepro.")
"""The compiler's own objects lead to all of its state."""
_MOST_ITEMS, _MOST_ARRAY_BYTES = 300_000, 1 << 24


class Refused(BaseException):
    """The code's own handlers let it pass. Its text is the rest of a sentence about that code."""


class Reachable(Holders):
    def __init__(
        self, twin: Callable[[torch.Tensor, str], torch.Tensor], refuse: Callable[[str], NoReturn]
    ) -> None:
        super().__init__()
        self.cached_code: set[types.CodeType | None] = set()
        self.arrays: list[tuple[Any, Any]] = []
        self._twin, self._refuse = twin, refuse
        self._waiting: collections.deque[tuple[Holder, Any]] = collections.deque()
        self._generators: list[tuple[random.Random, Any]] = []
        self._count = 0

    def lend(self, value: Any, path: str) -> Any:
        """What stands for `value` in the run."""
        lent = self._stand_in(value, path, False)
        self._fill()
        return lent

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Before its first line runs. Of a module, only what it names is followed."""
        self.names.update(code.co_names)
        spaces: list[tuple[Any, str]] = [(namespace, "")]
        seen = {id(namespace)}
        spaces += [(vars(sys.modules[e]), e) for e in code.co_names if _is_open(sys.modules.get(e))]
        for space, path in spaces:
            holder = self._hold(space, path, has_attributes=True, follows=False)
            for name in holder.before.keys() & set(code.co_names):
                self._waiting.append((holder, name))
                value = holder.before[name]
                if _is_open(value) and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    spaces.append((vars(value), holder.name(name)))
        self._fill()

    def draws(self) -> list[Any]:
        """The state of each of Python's generators, or None if it is as it was."""
        return [None if e.getstate() == state else e.getstate() for e, state in self._generators]

    def put_back(self) -> None:
        for holder in self._holders.values():
            objects.write(holder.owner, holder.before)
        for generator, state in self._generators:
            generator.setstate(state)

    def release(self) -> None:
        self._holders, self._met, self.arrays = {}, {}, []
        self._waiting.clear()

    def _fill(self) -> None:
        """Breadth first, so that each object gets its shortest name."""
        changed: dict[int, Holder] = {}
        while self._waiting:
            holder, key = self._waiting.popleft()
            value = holder.before[key]
            is_torchs = holder.is_torchs or (is_a(key, str) and key.endswith("_hooks"))
            lent = self._stand_in(value, holder.name(key), is_torchs)
            own = self._stand_in(key, holder.name(key), is_torchs)
            if own is not key:  # An optimizer keeps its state by tensors.
                holder.lent = {own if k is key else k: v for k, v in holder.lent.items()}
            if own is not key or holder.lent[own] is not lent:
                holder.lent[own] = lent
                if not is_a(holder.owner, dict) or own is not key:
                    changed[id(holder)] = holder
                elif dict.get(holder.owner, key) is value:  # The run may have rebound a global.
                    dict.__setitem__(holder.owner, key, lent)
        for holder in changed.values():
            objects.write(holder.owner, holder.lent)

    def _stand_in(self, value: Any, path: str, is_torchs: bool) -> Any:
        if is_a(value, (*SIMPLE, types.ModuleType, logging.Logger)):
            return value
        if id(value) not in self._met:
            self._met[id(value)] = (value, value, path)
            self._met[id(value)] = (value, self._meet(value, path, is_torchs), path)
        return self._met[id(value)][1]

    def _meet(self, value: Any, path: str, is_torchs: bool) -> Any:
        is_torchs &= is_a(value, (dict, tuple, *SEQUENCES))  # A hook itself is the program's.
        kind, inner = type(value), functools.partial(self._stand_in, is_torchs=is_torchs)
        if is_a(value, torch.Tensor):
            twin = self._twin(value, path)
            if twin is not value:
                vars(twin).update({k: inner(v, f"{path}.{k}") for k, v in vars(value).items()})
            return twin
        if is_of_numpy(value) and value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            self.arrays.append((value, value.copy("K")))
            return self.arrays[-1][1]
        if is_a(value, tuple):
            items = [inner(e, f"{path}[{at}]") for at, e in enumerate(tuple.__iter__(value))]
            is_same = all(a is b for a, b in zip(items, tuple.__iter__(value)))
            return value if is_same else tuple.__new__(kind, items)
        if kind is functools.partial:
            parts = inner((value.func, *value.args), path), inner(value.keywords, path)
            is_same = all(a is b for a, b in zip(parts[0], (value.func, *value.args)))
            return value if is_same else kind(*parts[0], **parts[1])
        if is_a(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
            inner(getattr(value, "__func__", None), path)
            owner = inner(value.__self__, path.rpartition(".")[0] or "self")
            return value if owner is value.__self__ else self._tripwire(value.__self__)
        if is_a(value, (staticmethod, classmethod, property, weakref.ref)):
            held = [getattr(value, e, None) for e in ("__func__", "fget", "fset")]
            inner((*held, value() if kind is weakref.ref else None), path)
        elif is_a(value, types.FunctionType) and value.__code__.co_filename.startswith(PACKAGE):
            inner(vars(value).get("__wrapped__"), path)  # Its closure leads to the watch.
        elif is_a(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                self._hold(cell, name)
            if not places.is_frameworks(value.__code__.co_filename):
                self._hold(value, path, has_attributes=True)
                self._hold(vars(value), path, has_attributes=True)
        elif is_a(value, type):
            for each in itertools.filterfalse(_is_torchs, type.mro(value)):
                self._hold(each, each.__name__, has_attributes=True)
        elif is_a(value, functools._lru_cache_wrapper):
            code = getattr(value.__wrapped__, "__code__", None)
            if code and places.is_users(code.co_filename) and not value.cache_info().currsize:
                return inner(value.__wrapped__, path)  # The compiler leaves the cache empty too.
            self.cached_code.add(code)
            inner(value.__wrapped__, path)
        elif kind is random.Random:
            self._generators.append((value, value.getstate()))
        elif objects.cannot_be_put_back(value):
            return self._tripwire(value)
        else:
            self._meet_object(value, path, is_torchs or is_a(value, torch.optim.Optimizer))
        return value

    def _tripwire(self, value: Any) -> Any:
        words = f"uses an object of type {type(value).__name__}"
        return objects.tripwire(value, functools.partial(self._refuse, words))

    def _meet_object(self, value: Any, path: str, is_torchs: bool) -> None:
        kind: Any = type(value)
        if type(value).__module__.startswith(_CLOSED) and not is_a(value, (torch.nn.Module, dict)):
            return
        is_container = is_a(value, (dict, set, *SEQUENCES))
        if is_container or objects.slots_of(kind):
            self._hold(value, path, has_attributes=not is_container, is_torchs=is_torchs)
        if (attributes := attributes_of(value)) is not None:
            self._hold(attributes, path, has_attributes=True, is_torchs=is_torchs)
        self._stand_in(type(value), path, is_torchs)

    def _hold(
        self,
        owner: Any,
        path: str,
        *,
        has_attributes: bool = False,
        is_torchs: bool = False,
        follows: bool = True,
    ) -> Holder:
        if id(owner) not in self._holders:
            items = read(owner)
            self._count += len(items)
            if self._count > _MOST_ITEMS:
                self._refuse("reaches too many Python objects")
            holder = Holder(owner, path, items, dict(items), has_attributes, is_torchs)
            self._holders[id(owner)] = holder
            others = (k for k, v in items.items() if not (is_a(v, SIMPLE) and is_a(k, SIMPLE)))
            self._waiting.extend((holder, each) for each in others if follows)
        return self._holders[id(owner)]


def _is_open(value: Any) -> bool:
    """Whether it is a module of the user's or of a library."""
    file = vars(value).get("__file__") if is_a(value, types.ModuleType) else None
    return isinstance(file, str) and not places.is_frameworks(file)


def _is_torchs(kind: type) -> bool:
    """Or Python's. A class that `exec` has made belongs to no module."""
    module = sys.modules.get(getattr(kind, "__module__", ""))
    return module is not None and not _is_open(module) and module.__name__ != "__main__"
