"""All that is known of Triton's insides. It is never imported here, as a stack may lack it."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

LAUNCHERS = (
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)
WRAPPERS = (("triton.runtime.autotuner", "Autotuner"), ("triton.runtime.autotuner", "Heuristics"))
"""Each of these classes has a method `run`. That of a wrapper ends in a launcher's."""
WRAPPED_LAUNCH = "triton_kernel_wrapper_mutation"
"""The higher-order operator that `wrap_triton` makes. Outside a graph it is a plain launch."""
_WRAPPING = "torch._library.triton"


def layers(kernel: Any) -> list[Any]:
    """Its wrappers from the outermost in, and then its launcher."""
    return [] if inspect.isfunction(kernel) else [kernel, *layers(kernel.fn)]


def source_function(kernel: Any) -> Any:
    return layers(kernel)[-1].fn


@contextlib.contextmanager
def intercepted(launch: Callable[..., Any], tune: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls of a launcher or an autotuner go to these, with the original first."""
    thread = threading.get_ident()

    def detour(original: Any, handle: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            is_own = threading.get_ident() == thread
            return handle(original, *args, **kwargs) if is_own else original(*args, **kwargs)

        return run

    with contextlib.ExitStack() as undo:
        # `wrap_triton` would turn a launch into an operator that refuses every dispatch mode.
        if switch := getattr(sys.modules.get(_WRAPPING), "set_wrap_triton_enabled", None):
            undo.enter_context(switch(False))
        for (module, name), handle in zip((*LAUNCHERS, WRAPPERS[0]), (launch, launch, tune)):
            if kind := getattr(sys.modules.get(module), name, None):
                undo.enter_context(mock.patch.object(kind, "run", detour(kind.run, handle)))
        yield


def untimed(tuner: Any, choice: int | None) -> Any:
    """A twin of an autotuner that times nothing, and leaves the program's choices alone.

    It takes the program's configuration, or else the `choice`th of those that suit its arguments.
    """
    twin = copy.copy(tuner)
    twin.cache, twin.cache_results = dict(tuner.cache) if choice is None else {}, False

    def prune(kwargs: Any) -> list[Any]:
        fitting = type(tuner).prune_configs(twin, kwargs)
        if choice is None:
            return [next((e for e in fitting if e is getattr(tuner, "best_config", 0)), fitting[0])]
        return [fitting[choice % len(fitting)]]

    twin.prune_configs, twin._bench = prune, lambda *args, **kwargs: [0.0]
    return twin


def is_kernel(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(LAUNCHERS[0][0]), "KernelInterface", ()))


def is_constant(value: Any) -> bool:
    """A type, a compile-time value or a device function, which a launch may take as an argument."""
    return is_kernel(value) or type(value).__module__.startswith("triton.language")


def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    kernel.run(*args, **kwargs)


def grid_code(kernel: Any, grid: Any, given: dict[str, Any]) -> str:
    """As Python text. A function becomes a table of its answers for each configuration."""
    if not callable(grid):
        return repr(tuple(map(int, grid)))
    metas, keys = [dict(given)], {}
    for layer in layers(kernel):
        for name, rule in getattr(layer, "values", {}).items():
            metas = [{**each, name: rule(each)} for each in metas]
        if configurations := getattr(layer, "configs", ()):
            metas = [{**each, **own.kwargs} for each in metas for own in configurations]
            keys.update(configurations[0].kwargs)
    table = {tuple(each[key] for key in keys): tuple(map(int, grid(each))) for each in metas}
    picked = "".join(f'meta["{key}"], ' for key in keys).strip()
    return f"lambda meta: {table!r}[{picked}]" if keys else repr(table[()])
