"""The two modes through which calls are seen, and their place on this thread's stacks.

They lie at the bottom, below any mode of the program's own, and are put on and taken off without
`with`. So torch does not count them when it asks whether a mode has been entered.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.backend import isolation
from torchrepro.worker.ops.functions import is_composite
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import callers, patches, places

__tracebackhide__ = True

Handler = Callable[[Any, Any, dict[str, Any], callers.Caller], Any]
"""It takes a function, its arguments, its keywords, and the caller through which to run it."""

_C: Any = torch._C
_INFRASTRUCTURE = list(getattr(getattr(_C, "_TorchDispatchModeKey", 0), "__members__", {}).values())
_PLAIN = torch.Tensor.__torch_dispatch__
_SUBCLASSES_UNWRAP = torch.__version__ >= "2.1"
_DEFAULT_DEVICE_IS_LOWEST = torch.__version__ >= "2.5"
_CAN_LOOK_BACK = hasattr(getattr(_C, "_RestorePythonTLSSnapshot", None), "__enter__")
SEES_BETWEEN_GRAPHS = torch.__version__ >= "2.12"
"""Whether the compiler's guards ignore an operator mode. Older ones would compile at each call."""
_HANDS_OVER = torch.overrides.handle_torch_function.__code__
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_takes_numbers = getattr(_C, "_should_allow_numbers_as_tensors", lambda name: True)
_OF_ATTRIBUTES = frozenset({"__get__", "__set__", "__delete__"})
_DEEPEST_WARNING = 3
"""In frames above a function of torch's. `nn.Softmax` reaches this far."""


def _keys(*names: str) -> list[Any]:
    return [getattr(_C.DispatchKey, name, name) for name in names]


_LAZY_BITS = _keys("Conjugate", "Negative", "ZeroTensor")
_AUTOCASTS = _keys("AutocastCPU", "AutocastCUDA")
_VIEWS = _keys("ADInplaceOrView")
_MODE_KEYS = _keys("Python", "PythonTLSSnapshot")
_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


class OperatorMode(TorchDispatchMode):
    def __init__(self, handler: Handler, of_wrapped: Handler | None = None) -> None:
        """`of_wrapped` gets each call on a DTensor, and `handler` the calls inside that."""
        super().__init__()
        self._handler, self._of_wrapped = handler, of_wrapped
        self._handing_over: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler into every program.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not patches.thread.depth:
            return self._dispatch(func, types, args, kwargs)
        hook = _C._dynamo.eval_frame.set_eval_frame(None)
        try:
            return self._dispatch(func, types, args, kwargs)
        finally:
            _C._dynamo.eval_frame.set_eval_frame(hook)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_traced = is_tracing()
        is_wrapped = any(each.__torch_dispatch__ is not _PLAIN for each in types)
        if is_wrapped and _SUBCLASSES_UNWRAP and not is_traced:
            is_new = threading.get_ident() not in self._handing_over
            if self._of_wrapped and is_new and _is_sharded(func, types, args):
                with _C.DisableTorchFunction():
                    return self._of_wrapped(func, args, kwargs or {}, self._to_the_subclass)
            self._handing_over.discard(threading.get_ident())
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        with _C.DisableTorchFunction():  # That layer has had this call already.
            args = _with_numbers_wrapped(func, args)
            if is_traced:
                return func(*args, **(kwargs or {}))
            if _is_a_wrapper(func):
                return self._through(func, args, kwargs or {})
            return self._handler(func, args, kwargs or {}, _as_alone)

    def _to_the_subclass(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call comes to this mode a second time, which then declines it."""
        self._handing_over.add(threading.get_ident())
        _OPERATORS.push(self)
        try:
            return operator(*args, **kwargs)
        finally:
            _OPERATORS.pop()
            self._handing_over.discard(threading.get_ident())

    def _through(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its kernel runs under this mode, so that the calls inside are shown in its place."""
        device = tensors_in((args, kwargs))[0].device
        keys = _C.DispatchKeySet(_C._dispatch_key_parse(_C._dispatch_key_for_device(device.type)))
        _OPERATORS.push(self)
        try:
            return operator.redispatch(keys, *args, **kwargs)
        finally:
            _OPERATORS.pop()


def _is_sharded(operator: Any, types: Any, args: Any) -> bool:
    """Other subclasses may count on `__torch_function__`, which a second dispatch goes without."""
    names = {each.__name__ for each in types}
    return names == {"DTensor"} and _with_numbers_wrapped(operator, args) is args


@functools.cache
def _is_a_wrapper(operator: Any) -> bool:
    return hasattr(operator, "redispatch") and traits_of(operator.name()).is_wrapper


def _with_numbers_wrapped(operator: Any, args: Any) -> Any:
    """A tensor that stands for a number, as a traced size does, reaches a mode as that number."""
    for at in _needs_tensors_at(operator):
        if at < len(args) and type(args[at]) in _NUMBERS:
            wrapped = torch.scalar_tensor(args[at], dtype=_NUMBERS[type(args[at])], device="cpu")
            args = (*args[:at], wrapped, *args[at + 1 :])
    return args


@functools.cache
def _needs_tensors_at(operator: Any) -> list[int]:
    """Only the operators of simple arithmetic, and the prims, take such a number back."""
    schema = getattr(operator, "_schema", None)
    if (
        schema is None
        or schema.name.startswith("prims::")
        or _takes_numbers(schema.name.removeprefix("aten::"))
    ):
        return []
    return [at for at, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]


def _as_alone(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Inside a mode torch skips every layer above it, though a kernel's own calls rely on some."""
    keys = [key for key in _LAZY_BITS if _is_excluded(key)]
    if _CAN_LOOK_BACK and (layers := _layers_inside(operator)):
        with _C._RestorePythonTLSSnapshot():
            keys += [key for key in layers if not _is_excluded(key)]
    for key in keys:
        _C._dispatch_tls_set_dispatch_key_excluded(key, False)
    try:
        return isolation.counting_writes(operator, args, lambda: operator(*args, **kwargs))
    finally:
        for key in keys:
            _C._dispatch_tls_set_dispatch_key_excluded(key, True)


@functools.cache
def _layers_inside(operator: Any) -> list[Any]:
    """Those that act on the calls which an operator makes, as it has no rule of its own for them.

    In inference mode a composite arrives whole. Its views of a weight must still require a
    gradient, since `matmul` chooses its kernel by that.
    """
    name = operator.name() if hasattr(operator, "name") else ""
    if not (name and _C._dispatch_has_kernel(name)):
        return []
    has_rule = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    if name.startswith("aten::"):
        return _VIEWS if is_composite(operator) and not has_rule(*_VIEWS) else []
    return [] if any(map(has_rule, _AUTOCASTS)) else _AUTOCASTS


class FunctionMode(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd itself sets an attribute while it holds the lock that `grad_fn` needs.
        if getattr(func, "__name__", "") in _OF_ATTRIBUTES:
            return func(*args, **kwargs)
        frame, depth = sys._getframe().f_back, 1
        if frame is not None and frame.f_code is _HANDS_OVER and frame.f_back is not None:
            kwargs = _with_dropped(func, frame.f_back, args, kwargs)
            frame, depth = frame.f_back.f_back, _DEEPEST_WARNING
        try:
            return self._handler(func, args, kwargs, callers.like(frame, depth))
        except Exception as error:
            places.hide_own_frames(error)
            raise


def _with_dropped(function: Any, frame: FrameType, args: Any, kwargs: dict[str, Any]) -> Any:
    """A few functions forget an argument as they hand over to a mode, as `l1_loss` its weight."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount
    if not isinstance(function, FunctionType) or function.__code__ is not code:
        return kwargs
    taken = min(len(args), code.co_argcount)
    dropped = [name for name in code.co_varnames[taken:count] if name not in kwargs]
    return {**kwargs, **{k: frame.f_locals[k] for k in dropped if frame.f_locals[k] is not None}}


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
        at = int(bool(modes) and _must_be_lowest(modes[0]))
        self.put([*modes[:at], *ours, *modes[at:]])


def _must_be_lowest(mode: Any) -> bool:
    """That of `set_default_device` must. That of `with torch.device` must end as the highest."""
    is_default = type(mode).__name__ == "DeviceContext" and hasattr(mode, "old_device")
    return is_default and _DEFAULT_DEVICE_IS_LOWEST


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
        if own := [each for each in ours if isinstance(each, stack.ours)]:
            stack.add(own)


def take_off(*, operators: bool = True, functions: bool = True) -> Callable[[], None]:
    """The result puts back what was there."""
    stacks = [*[_OPERATORS] * operators, *[_FUNCTIONS] * functions]
    removed = [(stack, stack.remove_ours()) for stack in stacks if stack.length()]

    def put_back() -> None:
        for stack, ours in removed:
            if ours:
                stack.add(ours)

    return put_back


@contextlib.contextmanager
def only(ours: Sequence[Any]) -> Iterator[None]:
    """With these of the watch's modes on, and no other of them."""
    put_back = take_off()
    put_on(ours)
    try:
        yield
    finally:
        take_off()
        put_back()


def past_operators(caller: callers.Caller, function: Any, args: Any, kwargs: Any) -> Any:
    """Runs a function with the operator mode off, so that torch takes its usual path."""
    if not (count := _OPERATORS.length()):
        return caller(function, args, kwargs)
    # A quiet step takes this path for each call outside its model.
    top = _OPERATORS.pop()
    if count == 1 and isinstance(top, OperatorMode):
        put_back = functools.partial(_C._push_on_torch_dispatch_stack, top)
    else:
        _OPERATORS.push(top)
        put_back = functools.partial(_OPERATORS.add, _OPERATORS.remove_ours())
    try:
        return caller(function, args, kwargs)
    finally:
        put_back()


def mend_keys() -> None:
    """A compiled function ends by restoring the dispatch keys that it had while ours was off."""
    if _OPERATORS.length() and hasattr(_C, "_dispatch_tls_set_dispatch_key_included"):
        for key in _MODE_KEYS:
            _C._dispatch_tls_set_dispatch_key_included(key, True)


@contextlib.contextmanager
def none_at_all() -> Iterator[None]:
    """Without the program's modes either, which must not count or change an observer's calls."""
    operators, functions = _OPERATORS.take(), _FUNCTIONS.take()
    try:
        yield
    finally:
        _OPERATORS.put(operators)
        _FUNCTIONS.put(functions)
