"""Noticing kernels that do not pass through torch's dispatcher."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import os
import sys
import types
from collections import Counter
from typing import Any

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.judge.kernels import triton_launches
from torchrepro.worker.watch import guard, modes, nodes
from torchrepro.worker.watch.blind_spots.custom_kernels import CustomKernels
from torchrepro.worker.watch.calls import NotSeen
from torchrepro.worker.watch.patches import Patches

__tracebackhide__ = True

_FUSED = ("prim::TensorExprGroup", "prim::CudaFusionGroup", "prim::oneDNNFusionGroup")


def notice(undo: contextlib.ExitStack, not_seen: NotSeen, custom: CustomKernels) -> None:
    custom.start(undo)
    kernels, patch = _Kernels(Patches(undo), not_seen, custom), Patches(undo)
    for runner in vars(getattr(torch._C, "_aoti", contextlib)).values():
        for name in ("run", "boxed_run"):
            if isinstance(runner, type) and name in vars(runner):
                patch.around(runner, name, kernels.packaged)
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patch.around(kind, "__call__", kernels.scripted)
    if hasattr(torch._ops, "HigherOrderOperator"):
        patch.around(torch._ops.HigherOrderOperator, "__call__", kernels.higher_order)
    patch.around(importlib.machinery.ExtensionFileLoader, "exec_module", kernels.loading)
    for loaded in list(sys.modules.values()):
        guard.attempt("an extension", kernels.extension, loaded)


class _Kernels:
    def __init__(self, patch: Patches, not_seen: NotSeen, custom: CustomKernels) -> None:
        self._patch, self._not_seen = patch, not_seen
        self._outside, self._extended = custom.outside, custom.extension
        self._hide = custom.hide_from_a_capture
        self._script_runs: Counter[str] = Counter()

    def packaged(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._outside("AOTInductor", "a compiled package")
        return original(*args, **kwargs)

    def scripted(self, original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        """TorchScript's operators are seen, until it fuses some after its first runs."""
        result = original(script, *args, **kwargs)
        self._script_runs[script.name] += 1
        runs = self._script_runs[script.name]
        if runs < 8 or not runs & (runs - 1):
            graph: Any = torch._C._last_executed_optimized_graph()
            if graph is not None and any(graph.findNode(kind) for kind in _FUSED):
                self._outside(script.name, "a kernel that TorchScript fused")
        return result

    def higher_order(self, original: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each refuses a mode for which it has no rule."""
        if torch._C._are_functorch_transforms_active():  # It is called again below the transform.
            return original(operator, *args, **kwargs)
        self._hide()
        node = nodes.current()  # A compiled graph answers for its own backward pass.
        is_shown = operator.name() == triton_launches.WRAPPED_LAUNCH
        if not (is_shown or modes.is_tracing() or (node and nodes.GRAPH in node.metadata)):
            self._not_seen(operator.name(), Reason.HIGHER_ORDER)
        with modes.only([]):
            return original(operator, *args, **kwargs)

    def loading(self, original: Any, loader: Any, module: Any) -> None:
        original(loader, module)
        self.extension(module)

    def extension(self, module: Any) -> None:
        if type(module) is types.ModuleType and _takes_tensors(module):
            self._wrap_members(module, module.__name__)

    def _wrap_members(self, owner: Any, home: str) -> None:
        for name, value in list(vars(owner).items()):
            if name.startswith("__") and name != "__call__":
                continue
            if isinstance(owner, type):
                is_function = type(value).__name__ == "instancemethod"  # pybind11's methods.
            else:
                is_function = isinstance(value, types.BuiltinFunctionType)
            if is_function:
                self._patch.around(owner, name, functools.partial(self._extended, f"{home}.{name}"))
            elif isinstance(value, type) and value.__module__ == home:
                self._wrap_members(value, f"{home}.{name}")
            elif isinstance(value, types.ModuleType) and value.__name__ == f"{home}.{name}":
                self._wrap_members(value, value.__name__)


def _takes_tensors(module: types.ModuleType) -> bool:
    """Whether it is a compiled module that is linked with torch's Python bindings."""
    path = vars(module).get("__file__")
    if not isinstance(path, str) or not path.endswith(".so"):
        return False
    if path.startswith(os.path.dirname(torch.__file__) + os.sep) or "functorch" in module.__name__:
        return False
    return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "THPVariableClass")
