"""The `@case` decorator and what it may declare."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Step = Callable[[], Mapping[str, Any]]
CaseFunction = Callable[..., Step]
F = TypeVar("F", bound=CaseFunction)

SPEC_ATTRIBUTE = "__torchrepro__"
_MOST_RANKS = 16
_WORD = re.compile(r"[\w.+-]+\Z")


def _one_of(what: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{what} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def _positive(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value > 0:
        raise ValueError(f"{what} is {value!r}; it must be a number above 0")


def _strings(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(map(str, value))


@dataclass(frozen=True)
class Tolerance:
    """An output's own limit on overall relative error, and why the usual one does not fit."""

    limit: float
    reason: str

    def __post_init__(self) -> None:
        _positive("a tolerance's limit", self.limit)
        if not self.reason.strip():
            raise ValueError("a tolerance needs its reason")


@dataclass(frozen=True)
class Control:
    """The variant to measure against. Over `ratio` times its `measure` is `slow`."""

    variant: str
    ratio: float = 3.0
    measure: str = "time"

    def __post_init__(self) -> None:
        _positive("a control's ratio", self.ratio)
        _one_of("a control's measure", self.measure, ("time", "first", "memory"))


@dataclass(frozen=True)
class Options:
    """What a case may set for all its variants, and a `Variant` for itself."""

    reference: str | CaseFunction | None = "cpu"
    fresh: bool = False
    isolate: bool = False
    threads: int = 2
    devices: Sequence[str] = ("cpu", "cuda")
    memory: float = 1.0
    timeout: float | None = None
    heavy: bool | str = False
    faults_gpu: bool = False
    min_torch: str | None = None
    needs: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    attention: str | None = None
    precision: str | None = None
    tolerance: Mapping[str, Tolerance] = field(default_factory=dict)
    control: Control | None = None
    reaches: Mapping[str, str] = field(default_factory=dict)
    compiled: bool = False
    ranks: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", _strings(self.devices))
        object.__setattr__(self, "needs", _strings(self.needs))
        if not callable(self.reference):
            _one_of("reference", self.reference, ("cpu", "same-device", None))
        for device in self.devices:
            _one_of("a device", device, ("cpu", "cuda"))
        _one_of("attention", self.attention, (None, "cudnn", "flash", "efficient", "math"))
        _one_of(
            "precision", self.precision, (None, "float64", "float32", "tf32", "float16", "bfloat16")
        )
        _one_of("heavy", self.heavy, (False, True, "cpu", "cuda"))
        _one_of("compiled", self.compiled, (False, True))
        _one_of("isolate", self.isolate, (False, True))
        _positive("threads", self.threads)
        if type(self.ranks) is not int or not 1 <= self.ranks <= _MOST_RANKS:
            raise ValueError(f"ranks is {self.ranks!r}; it must be from 1 to {_MOST_RANKS}")
        if self.ranks > 1 and self.compiled:
            raise ValueError("a case with ranks cannot be compiled=True")
        _positive("memory", self.memory)
        if self.timeout is not None:
            _positive("timeout", self.timeout)
        if self.min_torch is not None and not re.fullmatch(r"\d+(\.\d+)*", str(self.min_torch)):
            raise ValueError(f"min_torch is {self.min_torch!r}; write a release such as '2.1'")
        if not all(isinstance(each, Tolerance) for each in self.tolerance.values()):
            raise ValueError("tolerance maps an output's name to Tolerance(limit, reason)")
        if self.control is not None and not isinstance(self.control, Control):
            raise ValueError("control takes Control(variant, ratio)")

    def changed(self, changes: Mapping[str, Any]) -> Options:
        names = [each.name for each in dataclasses.fields(self)]
        for name in changes:
            if name not in names:
                near = difflib.get_close_matches(name, names + _CASE_ARGUMENTS, n=1)
                hint = f"; did you mean {near[0]!r}?" if near else ""
                raise TypeError(f"unknown case option {name!r}{hint}")
        return dataclasses.replace(self, **changes)


class Variant:
    """A variant's keyword arguments, with options that differ from its case's."""

    def __init__(self, arguments: Mapping[str, Any] | None = None, **options: Any) -> None:
        self.arguments = dict(arguments or {})
        self.options = options


@dataclass(frozen=True)
class Spec:
    """A decorated function with all that its decorator declared."""

    function: CaseFunction
    source: str | None
    symptom: tuple[str, ...]
    family: str | None
    kind: str
    seen: bool
    differs: str | None
    workaround: str | None
    variants: Mapping[str, tuple[Mapping[str, Any], Options]]


_CASE_ARGUMENTS = ["variants", *(each.name for each in dataclasses.fields(Spec)[1:])]


def case(
    *misuse: object,
    source: str | None = None,
    symptom: str | Sequence[str] = (),
    variants: Mapping[str, Mapping[str, Any] | Variant] | None = None,
    family: str | None = None,
    kind: str = "bug",
    seen: bool = False,
    differs: str | None = None,
    workaround: str | None = None,
    **options: Any,
) -> Callable[[F], F]:
    """Declare a function as a case. `docs/writing-cases.md` lists every argument."""
    if misuse:
        raise TypeError("write @case() with its parentheses, and name every argument")
    _one_of("kind", kind, ("bug", "limit", "model", "found"))
    if family is not None and not re.fullmatch(r"[a-z]\w*", family):
        raise ValueError(f"family is {family!r}; it names a pytest marker, such as 'conv'")
    shared = Options().changed(options)
    resolved = {}
    for name, given in (variants or {"reported": {}}).items():
        if not isinstance(name, str) or not _WORD.match(name):
            raise ValueError(f"variant name {name!r} may hold only letters, digits and _ . + -")
        variant = given if isinstance(given, Variant) else Variant(given)
        resolved[name] = (variant.arguments, shared.changed(variant.options))
    for name, (arguments, own) in resolved.items():
        if own.control is not None:
            _one_of("the control variant", own.control.variant, list(resolved))
            if own.control.variant == name:
                resolved[name] = (arguments, own.changed({"control": None}))

    def decorate(function: F) -> F:
        spec = Spec(
            function, source, _strings(symptom), family, kind, seen, differs, workaround, resolved
        )
        setattr(function, SPEC_ATTRIBUTE, spec)
        return function

    return decorate
