"""Reading and writing what Python objects hold, with none of their own code run."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import numbers
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

Items = dict[Any, Any]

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
_MUTABLE_INSIDE: Any = (Iterator, bytearray, memoryview, *weakref.ProxyTypes)
SIMPLE = (numbers.Number, str, bytes, type(None), enum.Enum, torch.Size, torch.dtype, range)
SEQUENCES = (list, collections.deque)
_OF_FUNCTIONS = ("__defaults__", "__kwdefaults__")
ABSENT = object()
_USES: dict[str, Callable[..., Any]] = {
    **{f"__{e}__": getattr(operator, e) for e in ("getitem", "setitem")},
    **{f"__{e.__name__}__": e for e in (setattr, iter, next, len, bool)},
    "__getattribute__": getattr,
    "__call__": lambda value, *args, **kwargs: value(*args, **kwargs),
    "__enter__": lambda value: value.__enter__(),
    "__exit__": lambda value, *args: value.__exit__(*args),
}


def tripwire(value: Any, trip: Callable[[], NoReturn]) -> Any:
    """Any use of it in this thread calls `trip`. Other threads reach `value` through it."""
    wire: Any = object.__new__(_Tripwire)
    object.__setattr__(wire, "parts", (value, trip, threading.get_ident()))
    return wire


def _tripping(use: Callable[..., Any]) -> Callable[..., Any]:
    def method(wire: Any, /, *args: Any, **kwargs: Any) -> Any:
        value, trip, thread = object.__getattribute__(wire, "parts")
        return trip() if threading.get_ident() == thread else use(value, *args, **kwargs)

    return method


_Tripwire = type("_Tripwire", (), {name: _tripping(each) for name, each in _USES.items()})


def is_a(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, it runs none of the value's code."""
    return _is_subclass(type(value), kinds)


_is_subclass: Callable[..., bool] = functools.lru_cache(maxsize=1 << 14)(issubclass)


def is_of_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, (numpy.ndarray, numpy.generic))


def cannot_be_put_back(value: Any) -> bool:
    kind: Any = type(value)
    if kind.__module__.startswith(_SHARED_WITH_OTHERS) or is_of_numpy(value):
        return True
    parts = (value, *(attributes_of(value) or {}).values())
    if any(is_a(each, threading.Thread) for each in parts):  # It may be changed at any time.
        return True
    is_native = (e for e in kind.__mro__ if is_a(vars(e).get("__new__"), types.BuiltinFunctionType))
    base = next(is_native) if attributes_of(value) is not None or slots_of(kind) else kind
    is_harmless = base.__module__.partition(".")[0] in HARMLESS_PACKAGES
    if kind.__module__.startswith("torch"):  # Its compiled classes have pybind11's base.
        return False
    has_hidden_state = base.__basicsize__ > object.__basicsize__
    return issubclass(base, _MUTABLE_INSIDE) or (has_hidden_state and not is_harmless)


def attributes_of(value: Any) -> Items | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


@functools.lru_cache(maxsize=1 << 12)
def slots_of(kind: Any) -> Items:
    own = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return {k: v for each in own for k, v in each.items() if is_a(v, types.MemberDescriptorType)}


def _base(container: Any) -> Any:
    """Its own methods may do more than store."""
    kinds = (collections.OrderedDict, dict, tuple, set, frozenset, *SEQUENCES)
    return next((each for each in kinds if is_a(container, each)), None)


def read(owner: Any) -> Items:
    if is_a(owner, dict):
        return dict(_base(owner).items(owner))
    if is_a(owner, (set, frozenset)):
        return dict.fromkeys(_base(owner).__iter__(owner))
    if is_a(owner, (tuple, *SEQUENCES)):
        return dict(enumerate(_base(owner).__iter__(owner)))
    if is_a(owner, type):
        return dict(vars(owner))
    if is_a(owner, types.FunctionType):
        return {name: getattr(owner, name) for name in _OF_FUNCTIONS}
    found = {}
    for name, slot in _members(owner).items():
        with contextlib.suppress(AttributeError, ValueError):  # It has no value yet.
            found[name] = slot.__get__(owner)
    return found


def _members(owner: Any) -> Items:
    kind: Any = type(owner)
    return {"": vars(kind)["cell_contents"]} if kind is types.CellType else slots_of(kind)


def write(owner: Any, items: Items) -> None:
    """Only what differs is touched, since the compiler's guards notice a write to a dict."""
    now, base = read(owner), _base(owner)
    changed = {k: v for k, v in items.items() if now.get(k, ABSENT) is not v}
    gone = [key for key in now if key not in items]
    if base and is_a(owner, dict):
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
    elif is_a(owner, (type, types.FunctionType)):
        setter: Any = type if is_a(owner, type) else object
        for key in gone:
            setter.__delattr__(owner, key)
        for key, value in changed.items():
            setter.__setattr__(owner, key, value)
    elif not base:
        for key in gone:
            _members(owner)[key].__delete__(owner)
        for key, value in changed.items():
            _members(owner)[key].__set__(owner, value)
