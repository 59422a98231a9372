"""Showing `autograd.Function`s, Triton launches and extensions' functions to the observers.

With no observer for them they are gaps, as is a backward pass whose forward nobody answered for.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.judge.kernels import triton_launches
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import guard, imports, modes, patches, signatures
from torchrepro.worker.watch.calls import Calls, NotSeen
from torchrepro.worker.watch.observer import LiveKernel
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.regions import Regions

__tracebackhide__ = True


class _Thread(threading.local):
    is_launching = False


class CustomKernels:
    def __init__(
        self, calls: Calls, regions: Regions, place: Callable[[], CallSite], not_seen: NotSeen
    ) -> None:
        self._calls, self._regions, self._place, self._not_seen = calls, regions, place, not_seen
        self.hide_from_a_capture = calls.hide_from_a_capture
        self._thread = _Thread()
        self._met: set[Hashable] = set()
        """Those of which nothing more is wanted. A quiet step calls them with no look."""
        self._answered: dict[Any, bool] = {}

    def start(self, undo: contextlib.ExitStack) -> None:
        self._undo, self._patch = undo, Patches(undo)
        for module, name in (*triton_launches.LAUNCHERS, *triton_launches.WRAPPERS):
            then = functools.partial(guard.attempt, "Triton", self._triton, module, name)
            undo.callback(imports.after_import(module, then))
        node = torch.autograd.function.BackwardCFunction
        for name in vars(node).keys() & {"apply", "apply_boxed"}:
            self._patch.around(node, name, self._backward, passes=self._is_answered)
        if self._calls.shows_kernels and "apply" in vars(torch.autograd.Function):
            self._functions()
            self._patch.around(torch.library.Library, "impl", self._registered)
            identities.listeners.append(self._callable)
            undo.callback(identities.listeners.remove, self._callable)
            for each in list(identities.references):
                if identities.kind_of(each) is KernelKind.CALLABLE:
                    self._callable(each)

    def extension(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_quiet() and name in self._met:
            return original(*args, **kwargs)
        call = LiveKernel(None, args, kwargs, self._place, KernelKind.EXTENSION, name)
        result = self._show(call, name, lambda: original(*args, **kwargs))
        if call.is_unanswered and tensors_in((args, kwargs, result)):
            self.outside(name, "a function of an extension")
        return result

    def _is_quiet(self) -> bool:
        is_unseen = self._regions.thread.is_unseen and not self._calls.capture
        return is_unseen and not self._regions.pace.checks_lengths

    def outside(self, name: str, what: str) -> None:
        self.hide_from_a_capture()
        if not (self._calls.is_in_an_operator or self._calls.has_a_source or modes.is_tracing()):
            self._not_seen(name, Reason.OUTSIDE_DISPATCHER, what)

    def _show(self, call: LiveKernel, mark: Hashable, run: Callable[[], Any]) -> Any:
        regions = self._regions
        if call.kind in (KernelKind.LAUNCH, KernelKind.EXTENSION):
            self.hide_from_a_capture()
        if not (self._calls.is_on and self._calls.shows_kernels) or modes.is_tracing():
            call.is_unanswered = self._calls.is_on and not modes.is_tracing()
            return run()
        if regions.is_profiled:
            if mark not in self._met:
                regions.missed[mark] = call.place()
            return run()
        regions.missed.pop(mark, None)
        result = self._calls.kernel(call, run)
        (self._met.discard if call.is_owed else self._met.add)(mark)
        return result

    def _functions(self) -> None:
        """`apply` is a class method, in Python or in C++ by the release."""
        own = vars(torch.autograd.Function)["apply"]
        apply = getattr(own, "__func__", own)  # The compiler would trace a frame in between.

        def applied(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if identities.is_torchs(function):
                return original(function, *args, **kwargs)
            is_transformed = torch._C._are_functorch_transforms_active()
            if is_transformed and any(each.requires_grad for each in tensors_in(args)):
                self._not_seen(function.__name__, Reason.CUSTOM_BACKWARD)  # It has torch's node.
            again, kind = own.__get__(None, function), KernelKind.FUNCTION
            call = LiveKernel(again, args, kwargs, self._place, kind, function)
            run = functools.partial(original, function, *args, **kwargs)
            result = self._show(call, _mark((function, *args)), run)
            self._answered[function] = self._answered.get(function, True) and not call.is_unanswered
            return result

        def passes(args: Any) -> bool:
            return identities.is_torchs(args[0]) or (self._is_quiet() and _mark(args) in self._met)

        detour = functools.wraps(apply)(patches.detoured(apply, applied, passes=passes))
        self._undo.enter_context(
            mock.patch.object(torch.autograd.Function, "apply", classmethod(detour))
        )
        for module, name, function in _aliases_of_apply():
            self._undo.enter_context(mock.patch.object(module, name, function.apply))

    def _is_answered(self, args: Any) -> bool:
        function = args[0]._forward_cls
        is_the_watchs = function.__module__.startswith("torchrepro.")
        return is_the_watchs or self._answered.get(function) or identities.is_torchs(function)

    def _backward(self, original: Any, node: Any, /, *args: Any) -> Any:
        """Its operators are seen, but right operators can make a wrong formula."""
        function = node._forward_cls
        if not (self._is_answered([node]) or modes.is_tracing()):
            code = getattr(inspect.unwrap(function.backward), "__code__", None)
            line = (code.co_filename, code.co_firstlineno) if code else None
            self._not_seen(function.__name__, Reason.CUSTOM_BACKWARD, line=line)
        return original(node, *args)

    def _registered(self, original: Any, library: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = args[2] if len(args) > 2 else kwargs.get("dispatch_key") or library.dispatch_key
        if len(args) > 1 and isinstance(args[0], str) and not str(key).startswith(("Meta", "Auto")):
            name = f"{library.ns}::{args[0].rpartition('::')[2].partition('.')[0]}"
            identities.implementations.setdefault(name, []).append(args[1])
        return original(library, *args, **kwargs)

    def _triton(self, module: str, name: str) -> None:
        def passes(args: Any) -> bool:
            return self._thread.is_launching or (self._is_quiet() and id(args[0]) in self._met)

        kind = getattr(sys.modules[module], name, None)
        if hasattr(kind, "run"):
            self._patch.around(kind, "run", self._launched, passes=passes)

    def _launched(self, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            # The interpreter and the autotuner call operators that are no part of the launch.
            outer, self._thread.is_launching = self._thread.is_launching, True
            try:
                with modes.only([]):
                    return original(kernel, *args, **kwargs)
            finally:
                self._thread.is_launching = outer

        is_torchs = identities.is_torchs(triton_launches.source_function(kernel))
        if is_torchs or kwargs.get("warmup") or self._thread.is_launching:
            return run()
        again = functools.partial(triton_launches.launch, kernel)
        call = LiveKernel(again, args, kwargs, self._place, KernelKind.LAUNCH, kernel)
        result = self._show(call, id(kernel), run)
        if id(kernel) in self._met:  # A quiet call of a wrapper goes on to these.
            self._met.update(map(id, triton_launches.layers(kernel)))
        if call.is_unanswered and not self._calls.shows_kernels:
            self.outside(call.name, "a Triton kernel")
        return result

    def _callable(self, own: Any) -> None:
        """Each name that the program has for it must lead here, so the object itself is changed."""
        target = own.forward if isinstance(own, torch.nn.Module) else own
        is_a_function = isinstance(own, types.FunctionType) and not patches.is_detour(own)
        if not (is_a_function or isinstance(own, torch.nn.Module)):
            what = "a callable that is neither a Python function nor a module"
            self._not_seen(identities.name_of(own), Reason.OUTSIDE_DISPATCHER, what)
            return
        inner = twin_of(own) if is_a_function else target

        def called(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = LiveKernel(inner, args, kwargs, self._place, KernelKind.CALLABLE, own)
            return self._show(call, id(own), functools.partial(original, *args, **kwargs))

        passes = lambda _: self._is_quiet() and id(own) in self._met  # noqa: E731
        detour = patches.detoured(inner, called, passes=passes)
        name, value = ("__wrapped__", inner) if is_a_function else ("forward", detour)
        if name in vars(own):
            self._undo.callback(vars(own).update, {name: vars(own)[name]})
        self._undo.callback(vars(own).pop, name)
        vars(own)[name] = value
        if is_a_function:
            self._undo.callback(setattr, own, "__code__", own.__code__)
            own.__code__ = leading_to(detour, own.__code__)


def _aliases_of_apply() -> list[tuple[Any, str, Any]]:
    """A module that is older than the watch may have bound one, as `swiglu = SwiGLU.apply`."""
    modules = [(k, v) for k, v in list(sys.modules.items()) if type(v) is types.ModuleType]
    return [
        (module, name, value.__self__)
        for path, module in modules
        if path.partition(".")[0] != "torch"
        for name, value in list(vars(module).items())
        if type(value) in (types.MethodType, types.BuiltinMethodType)
        and isinstance(value.__self__, torch.autograd.function.FunctionMeta)
        and value.__name__ == "apply"
    ]


def _mark(args: Any) -> Hashable:
    with torch._C.DisableTorchFunction():
        return args[0], signatures.outline(args[1:], has_options=True), torch.is_grad_enabled()


def twin_of(function: Any) -> Any:
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def leading_to(target: Any, code: types.CodeType) -> types.CodeType:
    """Code for a function with the closure of `code`, which hands its arguments to `target`."""
    cells = ", ".join(f"c{at}" for at in range(len(code.co_freevars)))
    made: dict[str, Any] = {}
    text = f"def outer({cells}): return lambda *a, **k: ([{cells}], 'target')[1](*a, **k)"
    exec(compile(text, __file__, "exec"), made)
    own = made["outer"](*code.co_freevars).__code__
    constants = tuple(target if each == "target" else each for each in own.co_consts)
    return own.replace(co_consts=constants, co_name=code.co_name)  # type: ignore[no-any-return]
