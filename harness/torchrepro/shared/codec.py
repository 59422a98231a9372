"""Frozen dataclasses to and from the plain values of JSON and TOML, with their types checked."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torchrepro.shared.suggestions import unknown

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))  # Python 3.9 lacks it.
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class DecodeError(ValueError):
    """A value that does not fit its field."""


def encode(value: Any) -> Any:
    if value is None or type(value) in _NAMES:
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {each.name: encode(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, (tuple, list)):
        return [encode(each) for each in value]
    if isinstance(value, Mapping):
        return {key: encode(each) for key, each in value.items()}
    return value


def decode(kind: type[T], data: object, *, strict: bool = False) -> T:
    """Build a `kind`. `strict` is for files that people write: it refuses unknown keys."""
    return typing.cast(T, _decoder(typing.cast(Any, kind), strict)(data))


@functools.cache
def _decoder(kind: Any, strict: bool) -> _Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        present = _decoder(arguments[0], strict)
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _decoder(arguments[0], strict)
        return lambda value: tuple(
            map(item, [value] if strict and isinstance(value, str) else _be(list, "a list", value))
        )
    if origin is Mapping:
        item = _decoder(arguments[1], strict)
        return lambda value: {k: item(v) for k, v in _be(dict, "a table", value).items()}
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind, strict)
    if isinstance(kind, enum.EnumMeta):
        return functools.partial(_member, kind)
    if kind is float:
        return _number
    return functools.partial(_be, kind, _NAMES[kind]) if kind in _NAMES else lambda value: value


def _record_decoder(kind: Any, strict: bool) -> _Decoder:
    hints = typing.get_type_hints(kind)
    fields = dataclasses.fields(kind)
    decoders = {each.name: _decoder(hints[each.name], strict) for each in fields}
    required = [
        each.name
        for each in fields
        if each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING
    ]

    def record(data: Any) -> Any:
        values = {}
        for name, value in _be(dict, "a table", data).items():
            if name in decoders:
                try:
                    values[name] = decoders[name](value)
                except DecodeError as error:
                    raise DecodeError(f"{name}: {error}") from None
            elif strict:
                raise DecodeError(unknown("key", name, decoders))
        for name in required:
            if name not in values:
                raise DecodeError(f"the key {name!r} is missing")
        return kind(**values)

    return record


def _be(kind: type, described: str, value: Any) -> Any:
    if type(value) is not kind:
        raise DecodeError(f"expected {described}, found {repr(value)[:60]}")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or abs(value) > 1e308 or not math.isfinite(value):
        raise DecodeError(f"expected a number, found {repr(value)[:60]}")
    return float(value)


def _member(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise DecodeError(unknown("value", str(value)[:60], [m.value for m in kind])) from None
