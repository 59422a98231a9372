"""Acting when the program imports a module, without importing it first.

A script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS above its import of torch.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any


def after_import(
    name: str, then: Callable[[], None], during: Callable[[], Any] = contextlib.nullcontext
) -> Callable[[], None]:
    """Call `then` once the module has loaded, or now if it has. The result cancels that.

    The module loads inside `during()`.
    """
    finder = _Finder(name, then, during)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove


class _Finder:
    def __init__(self, name: str, then: Callable[[], None], during: Callable[[], Any]) -> None:
        self._name = name
        self._then, self._during = then, during
        self._searching = False

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: types.ModuleType) -> None:
                with self._during():
                    load(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.remove()
                    self._then()

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec
