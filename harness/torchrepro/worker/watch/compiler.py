"""Watching `torch.compile`: the modes come off inside it, and each graph is shown as a whole.

Under a mode the compiler would fall back to eager code, and its kernels would go unchecked.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs.watch_log import Unseen
from torchrepro.worker.watch import imports, modes, patches
from torchrepro.worker.watch.patches import Patches

__tracebackhide__ = True

_BETWEEN = Unseen("torch.compile", Unchecked(Reason.BETWEEN_GRAPHS))
_NO_GRAPH = Unseen("torch.compile", Unchecked(Reason.NO_GRAPH))


class CompilerWatch:
    def __init__(
        self, run_graph: Callable[[Any, Any, Any], Any], write: Callable[[Unseen], None]
    ) -> None:
        self._run_graph = run_graph
        self._write = write
        self._graph_runs = 0
        self._is_on = False

    def start(self, undo: contextlib.ExitStack) -> None:
        self._is_on = True
        undo.callback(setattr, self, "_is_on", False)
        was_loaded = "torch._dynamo" in sys.modules
        patch = functools.partial(self._patch, Patches(undo), was_loaded)
        undo.callback(imports.after_import("torch._dynamo", patch))

    def _patch(self, patch: Patches, was_loaded: bool) -> None:
        if not hasattr(torch, "compile"):
            return
        from torch._dynamo import eval_frame, output_graph

        eval_frame.skip_code(patches.DETOUR_CODE)
        context = eval_frame.OptimizeContext
        patch.replace(context, "__call__", self._decorating)
        patch.replace(output_graph.OutputGraph, "call_user_compiler", self._compiling)
        if was_loaded:  # A notebook's functions compile again, so that their graphs are shown.
            earlier = [each for each in gc.get_objects() if type(each) is context]
            for each in earlier:
                self._hook(each)
            if earlier:
                torch._dynamo.reset()

    def _decorating(self, original: Any) -> Any:
        def decorate(context: Any, function: Any) -> Any:
            self._hook(context)
            return original(context, patches.without_detour(function))

        return decorate

    def _hook(self, context: Any) -> None:
        if vars(context).get("_torchrepro") is self:
            return
        context._torchrepro = self
        if hasattr(context, "enter_exit_hooks"):
            context.enter_exit_hooks.append(self._enter)
            return
        inner = context.extra_ctx_ctor  # Before torch 2.3.

        @contextlib.contextmanager
        def both() -> Any:
            with contextlib.ExitStack() as undo:
                undo.callback(self._enter())
                yield undo.enter_context(inner())

        context.extra_ctx_ctor = both

    def _enter(self) -> Callable[[], None]:
        put_back = modes.take_off()
        patches.compiled.depth += 1
        runs = self._graph_runs

        def leave() -> None:
            patches.compiled.depth -= 1
            put_back()
            if self._is_on and runs == self._graph_runs and sys.exc_info()[0] is None:
                self._write(_NO_GRAPH)

        return leave

    def _compiling(self, original: Any) -> Any:
        def compile_graph(output: Any, module: Any, *rest: Any, **named: Any) -> Any:
            eager = _copy(module)  # A backend may change the graph in place.
            compiled = original(output, module, *rest, **named)
            if output.export:
                return compiled
            if getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False):
                self._write(_BETWEEN)
            eager.replays = _replays_cuda_graphs(output)

            def run(*args: Any) -> Any:
                self._graph_runs += 1
                if not self._is_on or modes.is_tracing():
                    return compiled(*args)
                return self._run_graph(compiled, eager, args)

            run.__dict__.update(vars(compiled) if isinstance(compiled, types.FunctionType) else {})
            return run

        return compile_graph


def _copy(module: Any) -> Any:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return torch.fx.GraphModule(module, graph)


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
