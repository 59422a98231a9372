"""Showing each outermost transform of `torch.func`, with its plain equivalent."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from torchrepro.worker.judge.oracles.formulas import transforms
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes, patches
from torchrepro.worker.watch.calls import Calls
from torchrepro.worker.watch.observer import Source, SourceKind
from torchrepro.worker.watch.patches import Patches

__tracebackhide__ = True

_NAMES = ("vmap", "grad", "jvp")
"""Of `transforms.entries`. A `vjp` gives a function, so it is shown only as part of another."""


class Transforms(threading.local):
    is_inside = False

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def start(self, patch: Patches) -> None:
        for at, (owner, name) in enumerate(transforms.entries()[: len(_NAMES)]):
            patch.around(owner, name, functools.partial(self._entered, at), passes=_is_nested)
        for owner in (torch.func, torch._functorch.eager_transforms):
            patch.around(owner, "jacrev", self._jacrev)

    def _entered(self, at: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = functools.partial(transforms.plainly, transforms.entered, at)
        part = transforms.part_of_a_batch(args) if _NAMES[at] == "vmap" else None
        source = Source(plain, args[0], SourceKind.TRANSFORM, _NAMES[at], part)
        return self._show(source, original, *args, **kwargs)

    def _jacrev(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = original(function, *args, **kwargs)
        if patches.thread.depth:
            return made
        plain = functools.partial(transforms.plainly, made)
        show = functools.partial(
            self._show, Source(plain, function, SourceKind.TRANSFORM, "jacrev")
        )
        shown = functools.update_wrapper(patches.detoured(made, show, passes=_is_nested), made)
        vars(shown)["_torchrepro_original"] = made
        return shown

    def _show(self, source: Source, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Libraries build masks with `vmap`, from whole numbers alone."""
        has_floats = any(e.is_floating_point() or e.is_complex() for e in tensors_in(args))
        if self.is_inside or nodes.current() or not has_floats:
            return original(*args, **kwargs)
        self.is_inside = True
        try:
            return self._calls.compiled(source, original, *args, **kwargs)
        finally:
            self.is_inside = False


def _is_nested(_: Any) -> bool:
    return bool(torch._C._are_functorch_transforms_active())
