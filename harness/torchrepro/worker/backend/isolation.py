"""Computing in the midst of a user's program, unseen by it and untouched by its settings."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.utils import _python_dispatch

from torchrepro.worker.backend import flags

T = TypeVar("T")

_C: Any = torch._C
# Inside a dispatch mode, torch skips every layer above that mode.
_SKIPPED_IN_A_MODE = [
    getattr(_C.DispatchKey, name, name)
    for name in (
        *("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"),
        *("Conjugate", "Negative", "ZeroTensor", "PythonTLSSnapshot"),
    )
]
_AUTOCASTS = [getattr(_C.DispatchKey, name, name) for name in ("AutocastCPU", "AutocastCUDA")]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """No mode, autocast, grad mode or warning filter of the program's acts inside."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(_C.DisableTorchFunction())
        if _C._len_torch_dispatch_stack():
            undo.enter_context(without_modes())
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
        undo.enter_context(usual_dispatch())
        undo.enter_context(excluded(_AUTOCASTS, True))
        undo.enter_context(torch.no_grad())
        if torch.are_deterministic_algorithms_enabled():  # The judge's own operators would raise.
            undo.enter_context(flags.deterministic_algorithms(False))
        undo.enter_context(_without_warnings())
        undo.enter_context(flags.waiting_allowed())
        yield


def quietly(work: Callable[[], T]) -> T:
    """Inside `isolated`. Warnings from C++ wait for the innermost of torch's bindings to return.

    For a direct call of an operator that is the program's own call, which would show them. So the
    work is done inside another: `torch.Size` asks each of its items for an integer.
    """
    item = _Item(work)
    items: Any = [item]
    torch.Size(items)
    if item.errors:
        raise item.errors.pop()
    return item.results.pop()


class _Item(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self.results: list[T] = []
        self.errors: list[BaseException] = []

    def __index__(self) -> int:
        try:
            self.results.append(self._work())
        except BaseException as error:
            self.errors.append(error)
        return 0


def usual_dispatch() -> contextlib.AbstractContextManager[None]:
    return excluded(_SKIPPED_IN_A_MODE, False)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Autograd works inside, even within a program's checkpoint or its own backward pass."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.enable_grad())
        if _may_have_saved_tensor_hooks():
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(_detached, _detached))
        if hasattr(torch.autograd, "set_multithreading_enabled"):
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch.is_anomaly_enabled():
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
        yield


def generators(device: torch.device) -> list[torch.Generator]:
    found = [torch.default_generator]
    if device.type == "cuda":
        found.append(torch.cuda.default_generators[device.index or 0])
    return found


@contextlib.contextmanager
def same_generators(device: torch.device) -> Iterator[list[bool]]:
    """Puts torch's generators back. The list then says whether anything drew from them."""
    own = [] if flags.are_generators_held() else generators(device)
    states = [each.get_state() for each in own]
    has_drawn: list[bool] = []
    try:
        yield has_drawn
    finally:
        for generator, state in zip(own, states):
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)
                has_drawn.append(True)


def counting_writes(operator: Any, args: Sequence[Any], run: Callable[[], T]) -> T:
    """For an operator that runs inside a dispatch mode.

    An in-place foreach kernel raises its tensors' versions itself, and its slow path fails to
    inside a mode. Autograd would then take a view's old history for its present one.
    """
    if not _counts_its_own_writes(operator):
        return run()
    versions = [(each, each._version) for each in args[0] if not each.is_inference()]
    result = run()
    for each in [each for each, version in versions if each._version == version]:
        torch.autograd.graph.increment_version(each)
    return result


@functools.cache
def _counts_its_own_writes(operator: Any) -> bool:
    schema = getattr(operator, "_schema", None)
    if schema is None or not re.fullmatch(r"aten::_foreach_\w+_", schema.name):
        return False
    if not hasattr(torch.autograd.graph, "increment_version"):
        return False
    return not _C._dispatch_has_kernel_for_dispatch_key(operator.name(), "ADInplaceOrView")


def _may_have_saved_tensor_hooks() -> bool:
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is None or top(True) is not None


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


class _InThisThread:
    """In a warning filter, it takes the place of the pattern for the message."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """`catch_warnings` would make Python forget which warnings the program has shown already."""
    filters: Any = warnings.filters
    ignored = ("ignore", _InThisThread() if flags.are_held() else None, Warning, None, 0)
    filters.insert(0, ignored)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ignored)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    modes = [_python_dispatch._pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _python_dispatch._push_mode(mode)


@contextlib.contextmanager
def excluded(keys: list[Any], is_excluded: bool) -> Iterator[None]:
    changed = [key for key in keys if _C._dispatch_tls_is_dispatch_key_excluded(key) != is_excluded]
    for key in changed:
        _C._dispatch_tls_set_dispatch_key_excluded(key, is_excluded)
    try:
        yield
    finally:
        for key in changed:
            _C._dispatch_tls_set_dispatch_key_excluded(key, not is_excluded)
