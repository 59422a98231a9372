"""All the Python state that a function can reach, lent to it for one run and then put back.

For that run each tensor in it gives way to a twin, and whatever could not be put back, such as an
iterator or a file, to a tripwire.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import logging
import numbers
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from torchrepro.worker.watch import places
from torchrepro.worker.watch.callers import PACKAGE

Items = dict[Any, Any]

SIMPLE = (numbers.Number, str, bytes, type(None), enum.Enum, torch.Size, torch.dtype, range)
HARMLESS_PACKAGES = frozenset(
    "builtins torch numpy math cmath _operator operator itertools _functools functools"  # noqa: SIM905
    " _collections collections _abc abc re _sre typing _typing types _weakref weakref _contextvars"
    " _warnings _thread sys _heapq _bisect _struct _json _string _statistics unicodedata".split()
)
"""Their compiled code changes nothing but its arguments. Exceptions are refused by their names."""
_SHARED_WITH_OTHERS = (
    *("queue", "multiprocessing", "concurrent", "asyncio", "subprocess", "numpy.random"),
    *("torch._C._distributed", "torch.distributed", "torch.utils.data"),
)
_CLOSED = ("torch._", "torch.fx.graph", "typing", "torchrepro.")
"""The compiler's own objects lead to all of its state."""
_MUTABLE_INSIDE: Any = (Iterator, bytearray, memoryview, *weakref.ProxyTypes)
_SEQUENCES = (list, collections.deque)
_OF_FUNCTIONS = ("__defaults__", "__kwdefaults__")
_MOST_ITEMS, _MOST_ARRAY_BYTES, _DEEPEST = 300_000, 1 << 24, 12
_ABSENT = object()


class Refused(BaseException):
    """The code's own handlers let it pass. Its text is the rest of a sentence about that code."""


class _Tripwire:
    def __init__(self, trip: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "trip", trip)

    def __getattribute__(self, *_: Any, **__: Any) -> Any:
        object.__getattribute__(self, "trip")()

    __setattr__ = __call__ = __iter__ = __next__ = __len__ = __enter__ = __getattribute__
    __getitem__ = __setitem__ = __getattribute__


@dataclass
class _Holder:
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
        return f"{self.path}[{key!r}]" if _is(key, SIMPLE) else f"{self.path}[...]"


Changes = list[tuple[_Holder, list[Any]]]


class Reachable:
    def __init__(
        self, twin: Callable[[torch.Tensor, str], torch.Tensor], refuse: Callable[[str], NoReturn]
    ) -> None:
        self.names: set[str] = set()
        """All that the code of the user and of libraries has mentioned so far."""
        self.cached_code: set[types.CodeType | None] = set()
        self.arrays: list[tuple[Any, Any]] = []
        self._twin, self._refuse = twin, refuse
        self._holders: dict[int, _Holder] = {}
        self._met: dict[int, tuple[Any, Any, str]] = {}
        self._waiting: collections.deque[tuple[_Holder, Any]] = collections.deque()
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

    def changes(self) -> Changes:
        """The keys that have other values than were lent, in each holder that has any."""
        found = []
        for holder in self._holders.values():
            now, lent = _read(holder.owner), holder.lent
            keys = [k for k in {**lent, **now} if now.get(k, _ABSENT) is not lent.get(k, _ABSENT)]
            if holder.has_attributes:
                keys = [each for each in keys if each in self.names]
            if keys and not holder.is_torchs:
                found.append((holder, keys))
        return found

    def values_at(self, changes: Changes) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for holder, keys in changes:
            now = _read(holder.owner)
            if not holder.has_attributes:
                found[f"len({holder.path})"] = len(now)
            for key in (each for each in keys if _is(each, SIMPLE) and each in now):
                found.update(self.leaves(now[key], holder.name(key)))
        return found

    def leaves(self, value: Any, path: str, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
        """The tensors and simple values in it. An object from before the run gives its name."""
        if _is_of_numpy(value):
            with contextlib.suppress(TypeError, ValueError):
                yield path, torch.from_numpy(value.copy()) if value.shape else value.item()
        elif _is(value, (torch.Tensor, *SIMPLE)):
            yield path, value
        elif id(value) in self._holders or id(_attributes(value)) in self._holders:
            yield path, f"<{self._met.get(id(value), (0, 0, 'a module'))[2]}>"
        elif depth and _is(value, (tuple, set, frozenset, dict, *_SEQUENCES)):
            items = _read(value)
            yield f"len({path})", len(items)
            if _is(value, (dict, set, frozenset)):
                keys = [each for each in items if _is(each, SIMPLE)]
                yield f"the keys of {path}", tuple(keys) if _is(value, dict) else frozenset(keys)
            for key in (each for each in items if _is(each, SIMPLE)):
                yield from self.leaves(items[key], f"{path}[{key!r}]", depth - 1)
        elif depth and not (callable(value) or type(value).__module__.startswith("torch")):
            for key, each in {**(_attributes(value) or {}), **_read(value)}.items():
                yield from self.leaves(each, f"{path}.{key}", depth - 1)

    def draws(self) -> list[Any]:
        """The state of each of Python's generators, or None if it is as it was."""
        return [None if e.getstate() == state else e.getstate() for e, state in self._generators]

    def settings(self) -> Callable[[], bool]:
        """The result says whether the simple values that the code has named are as they are now."""
        kept = []
        for each in self._holders.values():
            items = ((k, v) for k, v in _read(each.owner).items() if _is(v, SIMPLE))
            if own := [(k, v) for k, v in items if k in self.names or not each.has_attributes]:
                kept.append((each.owner, own))
        return lambda: all(
            all(now.get(key) is value for key, value in own)
            for now, own in ((_read(owner), own) for owner, own in kept)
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

    def put_back(self) -> None:
        for holder in self._holders.values():
            _write(holder.owner, holder.before)
        for generator, state in self._generators:
            generator.setstate(state)

    def release(self) -> None:
        self._holders, self._met, self.arrays = {}, {}, []
        self._waiting.clear()

    def _fill(self) -> None:
        """Breadth first, so that each object gets its shortest name."""
        changed: dict[int, _Holder] = {}
        while self._waiting:
            holder, key = self._waiting.popleft()
            value = holder.before[key]
            is_torchs = holder.is_torchs or (_is(key, str) and key.endswith("_hooks"))
            lent = self._stand_in(value, holder.name(key), is_torchs)
            own = self._stand_in(key, holder.name(key), is_torchs)
            if own is not key:  # An optimizer keeps its state by tensors.
                holder.lent = {own if k is key else k: v for k, v in holder.lent.items()}
            if own is not key or holder.lent[own] is not lent:
                holder.lent[own] = lent
                if not _is(holder.owner, dict) or own is not key:
                    changed[id(holder)] = holder
                elif _read_one(holder.owner, key) is value:  # The run may have rebound a global.
                    dict.__setitem__(holder.owner, key, lent)
        for holder in changed.values():
            _write(holder.owner, holder.lent)

    def _stand_in(self, value: Any, path: str, is_torchs: bool) -> Any:
        if _is(value, (*SIMPLE, types.ModuleType, logging.Logger)):
            return value
        if id(value) not in self._met:
            self._met[id(value)] = (value, value, path)
            self._met[id(value)] = (value, self._meet(value, path, is_torchs), path)
        return self._met[id(value)][1]

    def _meet(self, value: Any, path: str, is_torchs: bool) -> Any:
        is_torchs &= _is(value, (dict, tuple, *_SEQUENCES))  # A hook itself is the program's.
        kind, inner = type(value), functools.partial(self._stand_in, is_torchs=is_torchs)
        if _is(value, torch.Tensor):
            twin = self._twin(value, path)
            if twin is not value:
                vars(twin).update({k: inner(v, f"{path}.{k}") for k, v in vars(value).items()})
            return twin
        if _is_of_numpy(value) and value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            self.arrays.append((value, value.copy("K")))
            return self.arrays[-1][1]
        if _is(value, tuple):
            items = [inner(e, f"{path}[{at}]") for at, e in enumerate(tuple.__iter__(value))]
            is_same = all(a is b for a, b in zip(items, tuple.__iter__(value)))
            return value if is_same else tuple.__new__(kind, items)
        if kind is functools.partial:
            parts = inner((value.func, *value.args), path), inner(value.keywords, path)
            is_same = all(a is b for a, b in zip(parts[0], (value.func, *value.args)))
            return value if is_same else kind(*parts[0], **parts[1])
        if _is(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
            inner(getattr(value, "__func__", None), path)
            owner = inner(value.__self__, path.rpartition(".")[0] or "self")
            return value if owner is value.__self__ else self._tripwire(value.__self__)
        if _is(value, (staticmethod, classmethod, property, weakref.ref)):
            held = [getattr(value, e, None) for e in ("__func__", "fget", "fset")]
            inner((*held, value() if kind is weakref.ref else None), path)
        elif _is(value, types.FunctionType) and value.__code__.co_filename.startswith(PACKAGE):
            inner(vars(value).get("__wrapped__"), path)  # Its closure leads to the watch.
        elif _is(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                self._hold(cell, name)
            if not places.is_frameworks(value.__code__.co_filename):
                self._hold(value, path, has_attributes=True)
                self._hold(vars(value), path, has_attributes=True)
        elif _is(value, type):
            for each in itertools.filterfalse(_is_torchs, type.mro(value)):
                self._hold(each, each.__name__, has_attributes=True)
        elif _is(value, functools._lru_cache_wrapper):
            code = getattr(value.__wrapped__, "__code__", None)
            if code and places.is_users(code.co_filename) and not value.cache_info().currsize:
                return inner(value.__wrapped__, path)  # The compiler leaves the cache empty too.
            self.cached_code.add(code)
            inner(value.__wrapped__, path)
        elif kind is random.Random:
            self._generators.append((value, value.getstate()))
        elif _cannot_be_put_back(value):
            return self._tripwire(value)
        else:
            self._meet_object(value, path, is_torchs or _is(value, torch.optim.Optimizer))
        return value

    def _tripwire(self, value: Any) -> _Tripwire:
        words = f"uses an object of type {type(value).__name__}"
        return _Tripwire(functools.partial(self._refuse, words))

    def _meet_object(self, value: Any, path: str, is_torchs: bool) -> None:
        kind: Any = type(value)
        if type(value).__module__.startswith(_CLOSED) and not _is(value, (torch.nn.Module, dict)):
            return
        is_container = _is(value, (dict, set, *_SEQUENCES))
        if is_container or _slots(kind):
            self._hold(value, path, has_attributes=not is_container, is_torchs=is_torchs)
        if (attributes := _attributes(value)) is not None:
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
    ) -> _Holder:
        if id(owner) not in self._holders:
            items = _read(owner)
            self._count += len(items)
            if self._count > _MOST_ITEMS:
                self._refuse("reaches too many Python objects")
            holder = _Holder(owner, path, items, dict(items), has_attributes, is_torchs)
            self._holders[id(owner)] = holder
            if follows:
                is_class = _is(owner, type)  # Python reads its special names by itself.
                keys = (k for k in items if not (is_class and k in ("__dict__", "__weakref__")))
                self._waiting.extend(
                    (holder, k) for k in keys if not (_is(items[k], SIMPLE) and _is(k, SIMPLE))
                )
        return self._holders[id(owner)]


def _is(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, it runs none of the value's code."""
    return _is_subclass(type(value), kinds)


_is_subclass: Callable[..., bool] = functools.lru_cache(maxsize=1 << 14)(issubclass)


def _is_open(value: Any) -> bool:
    """Whether it is a module of the user's or of a library."""
    file = vars(value).get("__file__") if _is(value, types.ModuleType) else None
    return isinstance(file, str) and not places.is_frameworks(file)


def _is_torchs(kind: type) -> bool:
    """Or Python's. A class that `exec` has made belongs to no module."""
    module = sys.modules.get(getattr(kind, "__module__", ""))
    return module is not None and not _is_open(module) and module.__name__ != "__main__"


def _is_of_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and _is(value, (numpy.ndarray, numpy.generic))


def _cannot_be_put_back(value: Any) -> bool:
    kind: Any = type(value)
    if kind.__module__.startswith(_SHARED_WITH_OTHERS) or _is_of_numpy(value):
        return True
    is_native = (e for e in kind.__mro__ if _is(vars(e).get("__new__"), types.BuiltinFunctionType))
    base = next(is_native) if _attributes(value) is not None or _slots(kind) else kind
    is_harmless = base.__module__.partition(".")[0] in HARMLESS_PACKAGES
    if kind.__module__.startswith("torch"):  # Its compiled classes have pybind11's base.
        return False
    return issubclass(base, _MUTABLE_INSIDE) or not (is_harmless or not _is_compiled(base))


def _is_compiled(kind: type) -> bool:
    """Whether its objects have state that Python cannot read."""
    return kind.__basicsize__ > object.__basicsize__


def _attributes(value: Any) -> Items | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


@functools.lru_cache(maxsize=1 << 12)
def _slots(kind: Any) -> Items:
    own = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return {k: v for each in own for k, v in each.items() if _is(v, types.MemberDescriptorType)}


def _base(container: Any) -> Any:
    """Its own methods may do more than store."""
    kinds = (collections.OrderedDict, dict, tuple, set, frozenset, *_SEQUENCES)
    return next((each for each in kinds if _is(container, each)), None)


def _marks(owner: Any, keys: list[Any]) -> Any:
    now = _read(owner)
    return len(now), [id(now.get(each)) for each in keys]


def _read_one(owner: Items, key: Any) -> Any:
    return dict.get(owner, key, _ABSENT)


def _read(owner: Any) -> Items:
    if _is(owner, dict):
        return dict(_base(owner).items(owner))
    if _is(owner, (set, frozenset)):
        return dict.fromkeys(_base(owner).__iter__(owner))
    if _is(owner, (tuple, *_SEQUENCES)):
        return dict(enumerate(_base(owner).__iter__(owner)))
    if _is(owner, type):
        return dict(vars(owner))
    if _is(owner, types.FunctionType):
        return {name: getattr(owner, name) for name in _OF_FUNCTIONS}
    found = {}
    for name, slot in _members(owner).items():
        with contextlib.suppress(AttributeError, ValueError):  # It has no value yet.
            found[name] = slot.__get__(owner)
    return found


def _members(owner: Any) -> Items:
    kind: Any = type(owner)
    return {"": vars(kind)["cell_contents"]} if kind is types.CellType else _slots(kind)


def _write(owner: Any, items: Items) -> None:
    """Only what differs is touched, since the compiler's guards notice a write to a dict."""
    now, base = _read(owner), _base(owner)
    changed = {k: v for k, v in items.items() if now.get(k, _ABSENT) is not v}
    gone = [key for key in now if key not in items]
    if base and _is(owner, dict):
        for key in gone:
            base.__delitem__(owner, key)
        if any(a is not b for a, b in zip(base.__iter__(owner), items)):
            base.clear(owner)
            changed = items
        for key, value in changed.items():
            base.__setitem__(owner, key, value)
    elif base and (changed or gone):
        base.clear(owner)
        base.update(owner, items) if base is set else base.extend(owner, items.values())
    elif _is(owner, (type, types.FunctionType)):
        setter: Any = type if _is(owner, type) else object
        for key in gone:
            setter.__delattr__(owner, key)
        for key, value in changed.items():
            setter.__setattr__(owner, key, value)
    elif not base:
        for key in gone:
            _members(owner)[key].__delete__(owner)
        for key, value in changed.items():
            _members(owner)[key].__set__(owner, value)
