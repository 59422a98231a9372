"""The names of torch's operators and functions, and of their parameters."""

from __future__ import annotations

import functools
import inspect
import linecache
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family

_HOMES = (
    *("torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch"),
    *("torch.Tensor", "torch._C._nn", "torch.nn.init"),
)
_PREFIXES = ("linalg_", "fft_", "special_")


def is_overload(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def short_name(function: Any) -> str:
    packet = getattr(function, "overloadpacket", function)
    return str(getattr(packet, "__name__", type(packet).__name__))


@functools.cache
def is_composite(overload: Any) -> bool:
    """Whether it has no kernel of its own, and only calls other operators."""
    schema = overload._schema
    name = schema.name + (f".{schema.overload_name}" if schema.overload_name else "")
    if not torch._C._dispatch_has_kernel(name):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(has("CompositeImplicitAutograd") and not has("CPU") and not has("CUDA"))


@functools.lru_cache(maxsize=4096)
def path_of(function: Any) -> str | None:
    if is_overload(function):
        schema = function._schema
        return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
    name = getattr(function, "__name__", "")
    names = dict.fromkeys([*(name.removeprefix(each) for each in _PREFIXES), name.replace("_", "")])
    for home in _HOMES:
        for each in names:
            if getattr(resolve(home), each, None) == function:
                return f"{home}.{each}"
    for home in _HOMES:  # An operator such as `__pow__` is known by another name.
        for each in dir(resolve(home)):
            if inspect.getattr_static(resolve(home), each, None) is function:
                return f"{home}.{each}"
    return None


@functools.cache
def resolve(path: str) -> Any:
    first, *rest = path.split(".")
    found: Any = functools.reduce(
        getattr, rest, torch if first == "torch" else getattr(torch.ops, first)
    )
    return found


@functools.lru_cache(maxsize=256)
def defined_by(source: str) -> Any:
    """The function that a text defines last."""
    given = {"torch": torch, "nn": nn, "F": F}
    names: dict[str, Any] = {**given, "__name__": "a_call"}
    file = f"<call {hash(source)}>"  # Triton reads a kernel's source from its file.
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    exec(compile(source, file, "exec", dont_inherit=True), names)
    return [each for each in names.values() if inspect.isfunction(each)][-1]


def parameters(function: Any, args: Sequence[Any]) -> list[str]:
    """A name for each of `args`."""
    kinds: Any = tuple(type(each) for each in args)
    return _parameters(function, kinds)


@functools.lru_cache(maxsize=4096)
def _parameters(function: Any, kinds: tuple[type, ...]) -> list[str]:
    if is_overload(function):
        names = [each.name for each in function._schema.arguments]
    else:
        names = _of_signature(function) or _of_schemas(getattr(function, "__name__", ""), kinds)
        names = ["input" if each == "self" and "input" not in names else each for each in names]
    return [names[at] if at < len(names) else f"argument{at}" for at in range(len(kinds))]


def _of_signature(function: Any) -> list[str]:
    if not inspect.isfunction(function):
        return []
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled graph wraps a built-in function.
        return []
    return [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _of_schemas(name: str, kinds: tuple[type, ...]) -> list[str]:
    """Of the overload whose parameters fit the arguments best."""
    best: tuple[int, list[str]] = (-1, [])
    if name.startswith("__"):
        is_indexing = traits_of(name).family is Family.INDEXING
        return ["input", "indices", "values"] if is_indexing else ["input", "other"]
    for schema in (
        torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else ()
    ):
        own = [each for each in schema.arguments if not each.kwarg_only]
        score = sum(_fits(str(each.type), kind) for each, kind in zip(own, kinds))
        if score > best[0]:
            best = (score, [each.name for each in own])
    return best[1] or ["input"]


def _fits(declared: str, kind: type) -> bool:
    if kind is type(None):
        return declared.startswith("Optional")
    if issubclass(kind, (list, tuple)):
        return "List" in declared
    if kind is bool:
        return "bool" in declared
    return issubclass(kind, torch.Tensor) == (declared in ("Tensor", "Optional[Tensor]"))
