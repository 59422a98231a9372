"""Whether a kernel's Python code does more than compute, which shows in the program's own run.

The judge's sandbox stops collectives and writes to other tensors. It cannot stop a counter.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import io
import itertools
import logging
import random
import socket
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchrepro.worker.backend import distributions
from torchrepro.worker.judge.kernels import triton_launches
from torchrepro.worker.observers.checker.objects import SIMPLE, read
from torchrepro.worker.tensors.plain import is_plain, why_not_plain
from torchrepro.worker.tensors.trees import map_leaves, tensors_in
from torchrepro.worker.watch.callers import PACKAGE

MAY_COMMUNICATE = "has compiled code that may communicate"

_FIXED = (*SIMPLE, slice, type(Ellipsis), torch.device, torch.layout, torch.memory_format)
_OUTLETS = (io.IOBase, socket.socket, logging.Logger, types.GeneratorType)
_ACTS = (print, open, torch.save, logging)
_CONTAINERS = (list, tuple, set, dict, collections.deque)
_DEEPEST, _MOST_ITEMS = 6, 64
_ADDRESSES = range(1 << 40, 1 << 48)
_MOST_ADDRESSES = _MOST_LEAVES = 1 << 16


def foreign_argument(given: Any) -> str | None:
    """What it works on that cannot be copied, in the plural."""
    leaves: list[Any] = []
    map_leaves(leaves.append, given)
    for each in itertools.islice(leaves, _MOST_LEAVES):
        if isinstance(each, torch.Tensor):
            if not is_plain(each):
                return why_not_plain(each) or "tensor subclasses"
        elif _is_a_record(each):
            map_leaves(leaves.append, vars(each))
        elif not (isinstance(each, _FIXED) or triton_launches.is_constant(each)):
            return f"an argument of type {type(each).__name__}"
    return "too many arguments" if len(leaves) > _MOST_LEAVES else None


def _is_fixed(value: Any) -> bool:
    """Whether a second run cannot change it. The sandbox guards a tensor."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return isinstance(value, (*_FIXED, torch.Tensor))


def _is_a_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and hasattr(value, "__dict__") and not callable(value)


def holds_addresses(args: Sequence[Any]) -> bool:
    """A kernel that is given pointers as numbers would write to the program's own memory."""
    if any(type(each) is int and each in _ADDRESSES for each in args):
        return True
    wide = (e for e in tensors_in(args) if e.element_size() == 8 and not e.is_floating_point())
    tables = (e.view(torch.int64) for e in wide if e.numel() <= _MOST_ADDRESSES)
    return any(((e >= _ADDRESSES.start) & (e < _ADDRESSES.stop)).any() for e in tables)


def has_other_ranks() -> bool:
    distributed = torch.distributed
    is_on = distributed.is_available() and distributed.is_initialized()
    return is_on and distributed.get_world_size() > 1


class PythonState:
    """All that some functions can reach by name. A library's helpers may keep their caches."""

    def __init__(self, functions: Sequence[Any], given: Any) -> None:
        self._roots, self._acts = (functions, given), False
        self._numpy = sys.modules.get("numpy.random")
        self._sizes: dict[int, tuple[dict[Any, Any], int]] = {}
        self._before = self._marks()

    @property
    def caches(self) -> dict[int, dict[Any, Any]]:
        """The dicts that have gained keys. That is no side effect, if they are `kept`."""
        return {key: each for key, (each, size) in self._sizes.items() if len(each) > size}

    def effect(self) -> str | None:
        """Since this was made, as the rest of a sentence about the kernel."""
        if self._acts:
            return "may print, log or use a file"
        return "changes Python state" if self._marks() != self._before else None

    def _marks(self) -> list[Hashable]:
        functions, given = self._roots
        self._seen: set[int] = set()
        found: list[Hashable] = [random.getstate()]
        if self._numpy:
            found.append(self._numpy.get_state()[2])
        found += [mark for each in functions for mark in self._of_function(each, _DEEPEST)]
        return [*found, *self._of(given, set(), _DEEPEST, False)]

    def _of_function(self, function: Any, depth: int) -> Iterator[Hashable]:
        names = set(_names_in(function.__code__))
        is_users = not distributions.of(function.__code__.co_filename)
        known = collections.ChainMap(function.__globals__, {"print": print, "open": open})
        values = [known[name] for name in sorted(names) if name in known]
        values += [each for cell in function.__closure__ or () for each in read(cell).values()]
        for each in (*values, function.__defaults__):
            yield from self._of(each, names, depth, is_users)

    def _of(self, value: Any, names: set[str], depth: int, is_users: bool) -> Iterator[Hashable]:
        if isinstance(value, (int, float, str, itertools.count)):
            yield repr(value)
            return
        yield id(value)
        if not depth or id(value) in self._seen or triton_launches.is_kernel(value):
            return
        self._seen.add(id(value))
        self._acts |= is_users and (isinstance(value, _OUTLETS) or any(value is e for e in _ACTS))
        inner: list[Any] = []
        if type(value) is dict:
            size = min(len(value), self._sizes.setdefault(id(value), (value, len(value)))[1])
            gained = itertools.islice(value.values(), size, None)
            yield size if all(map(_is_fixed, gained)) else len(value)
            inner = list(itertools.islice(value.values(), min(size, _MOST_ITEMS)))
        elif _is_a_record(value):
            inner = list(vars(value).values())
        elif isinstance(value, _CONTAINERS):
            yield len(value)
            items = value.values() if isinstance(value, dict) else value
            inner = list(itertools.islice(items, _MOST_ITEMS))
        elif isinstance(value, (staticmethod, classmethod, types.MethodType)):
            inner = [value.__func__, getattr(value, "__self__", None)]
        elif inspect.isfunction(value) and is_users and not _is_a_librarys(value):
            yield from self._of_function(value, depth - 1)
            inner = list(vars(value).values())
        elif not (inspect.ismodule(value) and _is_a_librarys(value)):
            own = getattr(value, "__dict__", {})
            inner = [own[name] for name in sorted(names) if name in own]
            inner += [type(value)] if is_users and not isinstance(value, type) else []
        elif value is torch:
            inner = [torch.save] if torch.save.__name__ in names else []
        for each in inner:
            yield from self._of(each, names, depth - 1, is_users)


@contextlib.contextmanager
def kept(caches: Iterable[dict[Any, Any]]) -> Iterator[None]:
    """Afterwards they hold what they did before."""
    before = [(each, dict(each)) for each in caches]
    try:
        yield
    finally:
        for cache, items in before:
            for key in cache.keys() - items.keys():
                del cache[key]
            cache.update(items)


def _is_a_librarys(value: Any) -> bool:
    file = getattr(getattr(value, "__code__", None), "co_filename", None)
    file = file or vars(value).get("__file__") or ""
    is_standard = file.startswith((logging.__file__.rpartition("logging")[0], PACKAGE))
    return not file or is_standard or bool(distributions.of(file))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)
