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

from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch import guard, imports, modes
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
    buffers: _Buffers | None = None


@dataclass
class _Buffers:
    """A package has buffers of its own, and its calls may update them."""

    values: dict[str, torch.Tensor]
    draws: bool
    written: dict[str, torch.Tensor] | None = None
    """By the module, if it has stood for the call in flight."""
    are_written: bool = False
    are_behind: bool = False

    def run(self, module: Any, values: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """The module gets stand-ins for `values`, and they are kept for the next call."""
        before = {name: (each, each._version) for name, each in values.items()}
        result = torch.func.functional_call(module, values, args, kwargs)
        self.written = {
            k: v for k, v in values.items() if v is not before[k][0] or v._version != before[k][1]
        }
        self.are_written |= bool(self.written)
        if self.are_written and self.are_behind:
            raise LookupError("it has missed a call")
        return result

    def after_a_call(self) -> None:
        """Only counts are followed, since rounded values would drift from the package's own."""
        written, self.written = self.written, None
        self.are_behind |= written is None or self.draws
        if written:
            with modes.only([]), isolation.isolated():
                self.values = {**self.values, **{k: v.detach() for k, v in written.items()}}
                floats = (e for e in written.values() if e.is_floating_point() or e.is_complex())
                self.are_behind |= not all(_is_a_count(e) for e in floats)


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
        origin = self._origin(args[0]) if args else None
        buffers = _buffers_of(origin.module(), args[0]) if origin else None
        path = original(*args, **kwargs)
        if origin and (key := _file(path)):
            # The compiler writes to a buffer that the module updates.
            state = _state(origin.module()) if buffers else origin.state
            self._packages[key] = _Origin(origin.module, state, None, buffers)
        return path

    def _loaded(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        served = original(*args, **kwargs)
        if origin := self._packages.get(_file(args[0] if args else kwargs.get("path"))):
            buffers = origin.buffers and replace(origin.buffers)
            self._origins[served] = replace(origin, buffers=buffers)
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
        run, buffers = functools.partial(original, served), self._origins[served].buffers
        try:
            return self._show(served, SourceKind.PACKAGE, "AOTInductor", run, args, kwargs)
        finally:
            if buffers:
                buffers.after_a_call()
                if buffers.are_written and buffers.are_behind:  # Its later calls are a gap.
                    self._origins.pop(served, None)

    def _show(
        self, made: Any, kind: SourceKind, name: str, run: Any, args: Any, kwargs: Any
    ) -> Any:
        def module() -> Any:
            origin = self._origin(made)
            if not (origin and (own := origin.buffers)):
                return origin and origin.module()
            return functools.partial(own.run, origin.module(), own.values)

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


def _buffers_of(module: Any, program: Any) -> _Buffers | None:
    own = dict(module.named_buffers()) if module is not None else {}
    if not (own and all(map(is_plain, own.values()))):
        return None
    if sum(each.numel() for each in own.values()) > _MOST_KEPT_ELEMENTS:
        return None
    tags = (tag for node in program.graph.nodes for tag in getattr(node.target, "tags", ()))
    with modes.only([]), isolation.isolated():
        values = {name: each.clone() for name, each in own.items()}
    return _Buffers(values, torch.Tag.nondeterministic_seeded in tags)


def _is_a_count(tensor: torch.Tensor) -> bool:
    """Even bfloat16 holds each whole number up to 256."""
    return bool((tensor == tensor.real.round().clamp(-256, 256)).all())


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
