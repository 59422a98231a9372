"""Following a module through `torch.export` and AOTInductor, to stand for what they make."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.worker.backend import flags
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch import guard, imports
from torchrepro.worker.watch.calls import Calls
from torchrepro.worker.watch.observer import Source, SourceKind
from torchrepro.worker.watch.patches import Patches

__tracebackhide__ = True

_MOST_KEPT_ELEMENTS = 1 << 24
"""A larger module is not kept alive for the sake of its package."""


@dataclass(frozen=True)
class _Origin:
    module: Callable[[], Any]
    state: Hashable
    """Of the module as it was exported. Once that changes, the two rightly differ."""
    own_state: Hashable = None
    """Of what was made from it, which a program may quantise or train."""


class Exports:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()
        self._packages: dict[Hashable, _Origin] = {}
        self._patched: set[type] = set()

    def start(self, undo: contextlib.ExitStack) -> None:
        patch = self._patch = Patches(undo)
        patch.around(torch.export, "export", self._exported)
        for name in ("run_decompositions", "module"):
            patch.around(torch.export.ExportedProgram, name, self._derived)
        packaging = functools.partial(guard.attempt, "AOTInductor", self._patch_packaging)
        undo.callback(imports.after_import("torch._inductor", packaging))

    def _patch_packaging(self) -> None:
        inductor = sys.modules["torch._inductor"]
        if hasattr(inductor, "aoti_load_package"):
            self._patch.around(inductor, "aoti_compile_and_package", self._packaged)
            self._patch.around(inductor, "aoti_load_package", self._loaded)

    def _exported(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = args[0] if args else kwargs.get("mod")
        state = _state(module)
        program = original(*args, **kwargs)
        is_small = sum(each.numel() for each in module.parameters()) <= _MOST_KEPT_ELEMENTS
        kept = (lambda: module) if is_small else weakref.ref(module)
        self._origins[program] = _Origin(kept, state, _state(program))
        return program

    def _derived(self, original: Any, program: Any, /, *args: Any, **kwargs: Any) -> Any:
        origin, made = self._origin(program), original(program, *args, **kwargs)
        if origin:
            self._origins[made] = replace(origin, own_state=_state(made))
            if isinstance(made, torch.nn.Module):
                self._patch_once(torch.fx.graph_module._WrappedCall, self._run_module, 1)
        return made

    def _packaged(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        origin, path = self._origin(args[0]) if args else None, original(*args, **kwargs)
        if origin and (key := _file(path)):
            self._packages[key] = replace(origin, own_state=None)
        return path

    def _loaded(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        served = original(*args, **kwargs)
        if origin := self._packages.get(_file(args[0] if args else kwargs.get("path"))):
            self._origins[served] = origin
            if self._patch_once(type(served), self._run_package, 0):
                self._patch.around(type(served), "load_constants", self._reloaded)
        return served

    def _reloaded(self, original: Any, served: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._origins.pop(served, None)
        return original(served, *args, **kwargs)

    def _patch_once(self, kind: type, around: Any, at: int) -> bool:
        if is_new := kind not in self._patched:
            self._patched.add(kind)
            self._patch.around(
                kind, "__call__", around, passes=lambda e: e[at] not in self._origins
            )
        return is_new

    def _run_module(self, original: Any, call: Any, made: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, call, made)
        return self._show(made, SourceKind.EXPORTED, "torch.export", run, args, kwargs)

    def _run_package(self, original: Any, served: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, served)
        return self._show(served, SourceKind.PACKAGE, "AOTInductor", run, args, kwargs)

    def _show(
        self, made: Any, kind: SourceKind, name: str, run: Any, args: Any, kwargs: Any
    ) -> Any:
        def module() -> Any:
            return (origin := self._origin(made)) and origin.module()

        return self._calls.compiled(
            Source(None, made, kind, name, find=module), run, *args, **kwargs
        )

    def _origin(self, made: Any) -> _Origin | None:
        origin = self._origins.get(made)
        is_same = origin and (origin.state, origin.own_state) == (
            _state(origin.module()),
            _state(made),
        )
        return origin if is_same else None


def _file(path: Any) -> Hashable:
    is_a_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path)
    return (os.path.realpath(path), os.stat(path).st_mtime_ns) if is_a_file else None


def _state(owner: Any) -> Hashable:
    """Its graph, the settings of its layers, and which values its weights have."""
    if isinstance(owner, torch.export.ExportedProgram):
        return str(owner.graph), tuple(map(_mark, owner.state_dict.values()))
    if not isinstance(owner, torch.nn.Module):
        return None
    parts = ((vars(e), e._parameters, e._buffers) for e in owner.modules())
    values = (value for own in itertools.chain(*parts) for value in own.values())
    return tuple(filter(None, map(_mark, values))), flags.autocast("cpu"), flags.autocast("cuda")


def _mark(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        is_counted = is_plain(value) and not value.is_inference()
        return (value.data_ptr(), value._version) if is_counted else id(value)
    if isinstance(value, (dict, list)):
        return len(value)
    return repr(value) if isinstance(value, (int, float, str)) else None
