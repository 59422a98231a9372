"""Watching `torch.compile`: each graph is shown as a whole, with the modes off inside it.

The compiler would trace a function mode, and older ones fall back to eager code under any mode.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.backend import toolchain
from torchrepro.worker.watch import guard, imports, modes, patches
from torchrepro.worker.watch.blind_spots import custom_kernels
from torchrepro.worker.watch.calls import Calls, NotSeen
from torchrepro.worker.watch.observer import Source
from torchrepro.worker.watch.patches import Patches

__tracebackhide__ = True

_NAME = "torch.compile"
_COMPILE_THEMSELVES = "torch.nn.attention.flex_attention"
"""What it compiles of its own accord has results that a kernel need not fill in."""
_AHEAD_OF_TIME = "torch._dynamo.aot_compile"


class CompilerWatch:
    def __init__(self, calls: Calls, not_seen: NotSeen) -> None:
        self._calls = calls
        self._not_seen = not_seen
        self._graph_runs = 0

    def start(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        undo.callback(imports.after_import("torch._inductor", toolchain.suit_conda))
        was_loaded = "torch._dynamo" in sys.modules
        patch = functools.partial(guard.attempt, _NAME, self._patch, Patches(undo), was_loaded)
        undo.callback(imports.after_import("torch._dynamo", patch, _as_at_a_programs_start))
        patch = functools.partial(guard.attempt, _NAME, self._patch_ahead_of_time, Patches(undo))
        undo.callback(imports.after_import(_AHEAD_OF_TIME, patch))

    def _patch(self, patch: Patches, was_loaded: bool) -> None:
        if not hasattr(torch, "compile"):
            return
        from torch._dynamo import convert_frame, eval_frame, output_graph

        for code in (patches.DETOUR_CODE, modes.OperatorMode.__torch_dispatch__.__code__):
            eval_frame.skip_code(code)
        context = eval_frame.OptimizeContext
        patch.replace(context, "__call__", self._decorating)
        patch.replace(output_graph.OutputGraph, "call_user_compiler", self._compiling)
        if hasattr(convert_frame, "_fullgraph_capture_frame"):  # A strict export's way in.
            patch.replace(convert_frame, "_fullgraph_capture_frame", _unwatched)
        layers, name = torch._dynamo.variables.nn_module, "unpatched_nn_module_call_impl"
        if hasattr(layers, name):  # It would take the watch for a patch, and guard in another way.
            self._undo.enter_context(mock.patch.object(layers, name, torch.nn.Module._call_impl))
        if was_loaded:  # A notebook's functions compile again, so that their graphs are shown.
            objects = gc.get_objects()
            earlier = [each for each in objects if type(each) is context]
            for each in earlier:
                self._hook(each)
            if earlier:
                torch._dynamo.reset()
            for each in objects if earlier and self._calls.shows_compiled else ():
                if type(each) is types.FunctionType and _is_compiled(each):
                    self._show_in_place(each)

    def _show_in_place(self, compiled: Any) -> None:
        """Each name that the program has for it must lead to the observers."""
        shown = self._detoured(custom_kernels.twin_of(compiled), compiled.__wrapped__)
        self._undo.callback(setattr, compiled, "__code__", compiled.__code__)
        compiled.__code__ = custom_kernels.leading_to(shown, compiled.__code__)
        torch._dynamo.eval_frame.skip_code(compiled.__code__)

    def _detoured(self, compiled: Any, source: Any) -> Any:
        show = functools.partial(self._calls.compiled, Source(source, source))
        return patches.detoured(compiled, show)

    def _patch_ahead_of_time(self, patch: Patches) -> None:
        """What `aot_compile` makes can be saved, so it must hold nothing of the watch's."""

        def naming(original: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                what = ("aot_compile", Reason.OUTSIDE_DISPATCHER, "a compiled package")
                guard.attempt(_NAME, self._not_seen, *what)
                return _unwatched(original)(*args, **kwargs)

            return run

        module = vars(sys.modules[_AHEAD_OF_TIME])
        patch.replace(sys.modules[_AHEAD_OF_TIME], "aot_compile_fullgraph", _unwatched)
        for name in module.keys() & {"AOTCompiledFunction", "AOTCompiledModel"}:
            patch.replace(module[name], "__call__", naming)

    def _decorating(self, original: Any) -> Any:
        def decorate(context: Any, function: Any) -> Any:
            self._hook(context)
            # `Module.compile`. Older compilers make no graph at all of one of torch's own layers.
            if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
                context._torchrepro_model = weakref.ref(owner)
            if patches.is_detour(function) and hasattr(function, "_torchrepro_original"):
                function = function._torchrepro_original  # The compiler must see its own frame.
            compiled = original(context, source := patches.without_detour(function))
            is_shown = self._calls.shows_compiled and not getattr(context, "export", False)
            if str(getattr(source, "__module__", "")).startswith(_COMPILE_THEMSELVES):
                is_shown &= getattr(source, "__name__", "") == "flex_attention"
            return self._shown(compiled, source) if is_shown else compiled

        return decorate

    def _shown(self, compiled: Any, source: Any) -> Any:
        """A module or a class comes back here with its `__call__`."""
        if not isinstance(compiled, types.FunctionType):
            return compiled
        shown = functools.update_wrapper(self._detoured(compiled, source), compiled)
        shown.__wrapped__ = compiled.__wrapped__  # type: ignore[attr-defined]
        if hasattr(shown, "_torchdynamo_wrapper_id"):  # By this the compiler knows its own.
            shown._torchdynamo_wrapper_id = id(shown)
        return shown

    def _hook(self, context: Any) -> None:
        if vars(context).get("_torchrepro") is self:
            return
        context._torchrepro = self
        if hasattr(context, "enter_exit_hooks"):
            context.enter_exit_hooks.append(functools.partial(self._enter, context))
            return
        inner = context.extra_ctx_ctor  # Before torch 2.3.

        @contextlib.contextmanager
        def both() -> Any:
            with contextlib.ExitStack() as undo:
                undo.callback(self._enter(context))
                yield undo.enter_context(inner())

        context.extra_ctx_ctor = both

    def _enter(self, context: Any) -> Callable[[], None]:
        is_export = getattr(context, "export", False) or modes.is_tracing()
        is_shown = self._calls.is_on and not (is_export or guard.thread.is_busy)
        if is_shown and not patches.thread.depth:
            model = vars(context).get("_torchrepro_model", lambda: None)()
            guard.attempt(_NAME, self._calls.begin_compiled, id(context), model)
        put_back = modes.take_off(operators=not (is_shown and modes.SEES_BETWEEN_GRAPHS))
        patches.thread.depth += 1
        runs = self._graph_runs

        def leave() -> None:
            patches.thread.depth -= 1
            put_back()
            if is_shown and runs == self._graph_runs and sys.exc_info()[0] is None:
                self._ran_eagerly(Reason.NO_GRAPH)

        return leave

    def _ran_eagerly(self, reason: Reason) -> None:
        if not modes.SEES_BETWEEN_GRAPHS:
            guard.attempt(_NAME, self._not_seen, _NAME, reason)

    def _compiling(self, original: Any) -> Any:
        def compile_graph(output: Any, module: Any, *rest: Any, **named: Any) -> Any:
            # A backend may change the graph in place.
            eager = None if output.export else guard.attempt(_NAME, _copy, module, output)
            compiled = _in_a_graph(original, output, module, *rest, **named)
            if eager is None:
                return compiled
            reason = getattr(module, "compile_subgraph_reason", None)
            eager.breaks = getattr(reason, "graph_break", False)

            def run(*args: Any) -> Any:
                self._graph_runs += 1
                if not self._calls.is_on or modes.is_tracing():
                    return compiled(*args)
                if eager.breaks:
                    self._ran_eagerly(Reason.BETWEEN_GRAPHS)
                return _in_a_graph(self._calls.graph, compiled, eager, args)

            # The compiler would unwrap a function that has its marks, and so leave this one out.
            marks = vars(compiled) if isinstance(compiled, types.FunctionType) else {}
            vars(run).update({k: v for k, v in marks.items() if not k.startswith("_torchdynamo")})
            return run

        return compile_graph


def _is_compiled(function: Any) -> bool:
    if "_torchdynamo_orig_callable" not in vars(function):
        return False
    cell = dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get("self")
    return cell is not None and type(cell.cell_contents) is torch._dynamo.eval_frame.OptimizeContext


def _unwatched(original: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        patches.thread.depth += 1
        try:
            return _in_a_graph(original, *args, **kwargs)
        finally:
            patches.thread.depth -= 1

    return run


def _in_a_graph(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    put_back, outer = modes.take_off(), patches.thread.is_in_a_graph
    patches.thread.is_in_a_graph = True
    try:
        return run(*args, **kwargs)
    finally:
        patches.thread.is_in_a_graph = outer
        put_back()


@contextlib.contextmanager
def _as_at_a_programs_start() -> Iterator[None]:
    """The judge may be the first to import the compiler, which then tries out a function mode."""
    with modes.none_at_all(), getattr(torch._C, "_EnableTorchFunction", contextlib.nullcontext)():
        yield


def _copy(module: Any, output: Any) -> Any:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    eager: Any = torch.fx.GraphModule(module, graph)
    eager.has_its_gradient_checked = False
    eager.replays = _replays_cuda_graphs(output)
    return eager


def _replays_cuda_graphs(output: Any) -> bool:
    backend = output.compiler_fn
    for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        while hasattr(backend, name):
            backend = getattr(backend, name)
    config = sys.modules.get("torch._inductor.config")
    return bool(
        (getattr(backend, "config", None) or {}).get("triton.cudagraphs")
        or getattr(backend, "compiler_name", "") == "cudagraphs"
        or (config and config.triton.cudagraphs)
    )
