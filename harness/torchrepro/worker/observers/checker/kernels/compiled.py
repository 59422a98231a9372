"""Checking a compiled graph that holds custom kernels, and so has no float64 form.

Its source is run on copies, which gives each kernel's arguments. Each kernel is then judged by
itself, and the compiled graph against that run.
"""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Level
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.function_call import FunctionCall, results_in
from torchrepro.worker.judge.kernels import examination, triton_launches
from torchrepro.worker.judge.kernels.comparing import Runs
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.judge.kernels.sandbox import SideEffect
from torchrepro.worker.judge.references import placing
from torchrepro.worker.observers.checker import subgraphs
from torchrepro.worker.observers.checker.kernels import records, side_effects
from torchrepro.worker.observers.checker.kernels.findings import Findings
from torchrepro.worker.observers.checker.kernels.records import Frame, SeenKernel
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import descriptions
from torchrepro.worker.ops import judging as calls
from torchrepro.worker.ops.kernels import identities, judging
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_LAUNCHES = "torch._higher_order_ops.triton_kernel_wrap"


@dataclass(frozen=True)
class _Met:
    node: fx.Node
    owner: Any
    kernel: KernelCall


class CompiledKernels:
    def __init__(self, watch: Watch, registry: CallRegistry) -> None:
        self._watch, self._registry = watch, registry
        self._findings = Findings(watch, registry)

    def takes(self, module: fx.GraphModule) -> bool:
        """Before torch 2.5 a graph holds the model's own layers, which cannot be run again."""
        own = list(module.graph.nodes)
        if not any(map(_is_kernel, own)) or any(each.op == "call_module" for each in own):
            return False
        return not subgraphs.has_foreign_operator(module, but=identities.is_custom_operator)

    def before(self, call: LiveCall, known: SeenCall) -> Callable[[Any], Judgement]:
        """The result takes what the program's own run of the graph returned."""
        operators = {identities.owner(e.target) for e in _nodes(call.eager) if _is_operator(e)}
        functions = [function for each in operators for function in identities.functions_of(each)]
        given, copies = judging.bound(None, None, call.args, {}), None
        refusal = unchecked(Reason.TOO_LARGE)
        if what := side_effects.foreign_argument(list(call.args)):
            refusal = unchecked(Reason.NOT_PLAIN, what)
        else:
            with contextlib.suppress(placing.TooLarge), isolation.isolated():
                copies = records.copied(given, {}, is_launch=False)
        state = side_effects.PythonState(functions, ())

        def judge(result: Any) -> Judgement:
            found, effect = refusal, state.effect()
            if any(map(identities.is_native, operators)) and side_effects.has_other_ranks():
                effect = side_effects.MAY_COMMUNICATE
            if effect:
                found = unchecked(Reason.SIDE_EFFECT, effect)
            elif copies:
                with self._watch.unseen():
                    found = calls.safely(lambda: self._judge(call, copies, result))
            known.is_declined = not self._watch.settings.every_call
            self._registry.judged(known, found)
            if found.outcome.failed and self._registry.is_new_line(known, call.place()):
                self._registry.found(known, call.place(), found, None)
            return found

        return judge

    def _judge(self, call: LiveCall, copies: KernelCall, result: Any) -> Judgement:
        source = _Source(call.eager)
        kernel = replace(copies, call=replace(copies.call, function=source))
        try:
            forward = kernel.run()
            met, source.met = source.met or [], None
            faulty = [self._judge_kernel(each, call) for each in met]
            kernel = kernel.with_upstream(examination.made_up_upstream(forward))
            runs = Runs(kernel, kernel.run(), is_whole=True)
            poisoned = runs.compared(kernel.run(fresh=True).results)
        except SideEffect as effect:
            return unchecked(Reason.SIDE_EFFECT, str(effect))
        if (found := judging.of_comparison(poisoned)).outcome.failed and not any(faulty):
            return replace(found, relation=Relation.UNWRITTEN)
        if forward.has_drawn:
            return unchecked(Reason.RANDOM)
        got = {name: each.detach() for name, each in results_in(result).items()}
        if kernel.call.upstream and call.eager.replays:
            self._watch.not_seen(COMPILED, Reason.GRAPH_GRADIENT)
        elif kernel.call.upstream:
            compiled = replace(kernel.call, function=call.function).copy_as_laid_out()
            with isolation.same_generators(compiled.device):
                got = {**{k: v.detach() for k, v in compiled.run().items()}, **got}
        found = judging.of_comparison(runs.compared(got))
        if found.outcome.failed and any(faulty):  # The two forms of such a kernel need not agree.
            return unchecked(Reason.PARTS_ONLY, "one of its kernels is faulty")
        return found

    def _judge_kernel(self, met: _Met, graph: LiveCall) -> bool:
        """Whether it is faulty."""
        call, name = met.kernel.call, identities.name_of(met.owner)
        place = subgraphs.place_of(met.node, self._watch.places) or graph.place()
        text = f"{place.line} {descriptions.key(None, [*call.tensors.values()], {})}"
        if (known := self._registry.known.get((met.owner, text))) is None:
            known = self._registry.add((met.owner, text), name, Level.KERNEL, place, text)
            is_whole = identities.kind_of(met.owner) is KernelKind.OPERATOR
            reference = identities.references.get(met.owner)
            judgement, result = judging.judge_passes(
                met.kernel, None, reference if is_whole else None
            )
            if reference and not is_whole:
                self._watch.not_seen(name, Reason.COMPILED_REFERENCE)
            seen = SeenKernel(met.owner, place, known)
            evidence = result[-1].evidence if result and judgement.checked else None
            self._findings.shown(Frame(seen), known, evidence)
            if judgement.outcome.failed:
                case = self._findings.described(seen, result[-1].kernel) if is_whole else None
                self._findings.report(seen, known, judgement, case)
            self._registry.judged(known, judgement)
        return known.is_faulty


class _Source(fx.Interpreter):
    """Runs a graph eagerly. In its first run it keeps copies of each kernel's arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        module = copy.deepcopy(module)
        self._launches = [each for each in _nodes(module) if _is_launch(each)]
        for node in self._launches:  # The higher-order operator refuses every dispatch mode.
            node.target = sys.modules[_LAUNCHES].triton_kernel_wrapper_mutation_dense
        super().__init__(module)
        self.met: list[_Met] | None = []
        self._kinds: set[Any] = set()

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    def run_node(self, node: fx.Node) -> Any:
        if self.met is not None and (_is_kernel(node) or node in self._launches):
            call, owner = self._bound(node, *self.fetch_args_kwargs_from_env(node))
            kind = (
                owner,
                node.meta.get("stack_trace"),
                descriptions.key(None, [*call.tensors.values()], {}),
            )
            if kind not in self._kinds:
                self._kinds.add(kind)
                with isolation.isolated():
                    copies = records.copied(call, {}, is_launch=node in self._launches)
                self.met.append(_Met(node, owner, copies))
        return super().run_node(node)

    def _bound(self, node: fx.Node, args: Any, kwargs: Any) -> tuple[FunctionCall, Any]:
        target: Any = node.target
        if _is_operator(node):
            owner = identities.owner(target)
            return judging.bound(target, owner, args, kwargs), owner
        if node in self._launches:
            owner = sys.modules[_LAUNCHES].kernel_side_table.get_kernel(kwargs["kernel_idx"])
            launch = lambda **given: target(**{**kwargs, "kwargs": given})  # noqa: E731
            return judging.bound(launch, owner, (), kwargs["kwargs"]), owner
        apply = functools.partial(target, *args[:2], **kwargs)
        return judging.bound(apply, apply, args[2:], {}), _function_behind(args[0])


def _function_behind(forward: fx.GraphModule) -> Any:
    """The graph knows only the lines of its `forward`."""
    lines = {line for node in forward.graph.nodes for line in subgraphs.lines_of(node)}
    classes: list[Any] = [torch.autograd.Function]
    for each in classes:
        classes += each.__subclasses__()
        for code in (e.__code__ for e in identities.functions_of(each)[:1]):
            own = {(code.co_filename, number) for _, number in dis.findlinestarts(code)}
            if own & lines:
                return each
    return torch.autograd.Function


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return (node for graph in graphs for node in graph.nodes)


def _is_operator(node: fx.Node) -> bool:
    return identities.is_custom_operator(node.target)


def _is_launch(node: fx.Node) -> bool:
    return node.target is getattr(sys.modules.get(_LAUNCHES), triton_launches.WRAPPED_LAUNCH, 0)


def _is_kernel(node: fx.Node) -> bool:
    applying = sys.modules.get("torch._functorch.autograd_function")
    is_function = node.target is getattr(applying, "autograd_function_apply", 0)
    return is_function or _is_operator(node) or _is_launch(node)
