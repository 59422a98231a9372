"""The two modes through which calls are seen, and their place on this thread's stacks.

They lie at the bottom, below any mode of the program's own, and are put on and taken off without
`with`. So torch does not count them when it asks whether a mode has been entered.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchrepro.worker.backend import isolation

__tracebackhide__ = True

Handler = Callable[[Any, Any, dict[str, Any]], Any]

_C: Any = torch._C
_INFRASTRUCTURE = list(getattr(getattr(_C, "_TorchDispatchModeKey", 0), "__members__", {}).values())
_PLAIN = torch.Tensor.__torch_dispatch__
_SUBCLASSES_UNWRAP = torch.__version__ >= "2.1"


class OperatorMode(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler into every program.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _SUBCLASSES_UNWRAP and any(each.__torch_dispatch__ is not _PLAIN for each in types):
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        with _C.DisableTorchFunction():  # That layer has had this call already.
            if is_tracing():
                return func(*args, **(kwargs or {}))
            result = self._handler(func, args, kwargs or {})
            isolation.count_writes(func, args)
            return result


class FunctionMode(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__" or is_tracing():
            return func(*args, **(kwargs or {}))
        return self._handler(func, args, kwargs or {})


def is_tracing() -> bool:
    """Whether calls are being recorded into a graph, where an observer's own would land too."""
    if _C._is_tracing() or any(map(_has_mode, _INFRASTRUCTURE)):
        return True
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _has_mode(key: Any) -> bool:
    return _C._get_dispatch_mode(key) is not None


@dataclass(frozen=True)
class _Stack:
    ours: type
    length: Callable[[], int]
    pop: Callable[[], Any]
    push: Callable[[Any], None]

    def take(self) -> list[Any]:
        """Empty the stack, and give its modes from the bottom up."""
        return [self.pop() for _ in range(self.length())][::-1]

    def put(self, modes: list[Any]) -> None:
        for mode in modes:
            self.push(mode)

    def remove_ours(self) -> list[Any]:
        modes = self.take()
        self.put([each for each in modes if not isinstance(each, self.ours)])
        return [each for each in modes if isinstance(each, self.ours)]

    def add(self, ours: list[Any]) -> None:
        modes = self.take()
        # torch insists that the mode of `set_default_device` is the lowest.
        at = 1 if modes and type(modes[0]).__name__ == "DeviceContext" else 0
        self.put([*modes[:at], *ours, *modes[at:]])


_OPERATORS = _Stack(
    OperatorMode,
    _C._len_torch_dispatch_stack,
    torch.utils._python_dispatch._pop_mode,
    torch.utils._python_dispatch._push_mode,
)
_FUNCTIONS = _Stack(
    FunctionMode,
    _C._len_torch_function_stack,
    torch.overrides._pop_mode,
    torch.overrides._push_mode,
)


def put_on(ours: Sequence[Any]) -> None:
    """The caller must hold them: torch 2.6 frees a mode as it pops it, if nothing else does."""
    for stack in (_OPERATORS, _FUNCTIONS):
        stack.add([each for each in ours if isinstance(each, stack.ours)])


def take_off(*, operators: bool = True, functions: bool = True) -> Callable[[], None]:
    """The result puts back what was there."""
    stacks = [*[_OPERATORS] * operators, *[_FUNCTIONS] * functions]
    removed = [(stack, stack.remove_ours()) for stack in stacks]

    def put_back() -> None:
        for stack, ours in removed:
            if ours:
                stack.add(ours)

    return put_back


@contextlib.contextmanager
def none_at_all() -> Iterator[None]:
    """Without the program's modes either, which must not count or change an observer's calls."""
    operators, functions = _OPERATORS.take(), _FUNCTIONS.take()
    try:
        yield
    finally:
        _OPERATORS.put(operators)
        _FUNCTIONS.put(functions)
