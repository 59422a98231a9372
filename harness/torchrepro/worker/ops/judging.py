"""Judging single calls in this process: a program's live ones, and rebuilt ones."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from torchrepro.shared.calls.description import Call, is_in_place
from torchrepro.shared.calls.judgements import EXACT_VALUES, Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome, OutputError
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.cases import exceptions
from torchrepro.worker.judge import function_call, pipeline, refusals
from torchrepro.worker.judge.calls import chunking, operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, mismatch_report
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import RESULT, FunctionCall
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import GRADIENT, Budget, Drawn, Named
from torchrepro.worker.judge.subjects import operator
from torchrepro.worker.judge.subjects.defined import DefinedFunction
from torchrepro.worker.judge.subjects.function import FunctionRun
from torchrepro.worker.ops import descriptions, functions, milder_values, rebuilding
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real
from torchrepro.worker.tensors.trees import named_tensors, tensors_in

_Found = TypeVar("_Found")


class Examined(NamedTuple):
    judgement: Judgement
    verdicts: Sequence[OutputVerdict] = ()
    """On each output, where it came to that."""


class Pending:
    """An overload that is about to run."""

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        budget: Budget,
    ) -> None:
        self._given = (function, args, kwargs)
        live = OpCall.bind(function, args, kwargs)
        # A copy of all that an optimizer writes would be as large as the model.
        at = self._item = chunking.item_to_sample(live, budget.sampler) if budget.sampler else None
        self._live = self._before = (
            live if at is None else chunking.of_lists(live, {}, at, at + 1)[0]
        )
        self._budget = budget
        self._refusal = refusals.of_call(self._live)
        self._copies: dict[int, torch.Tensor] = {}
        self._around: dict[str, storages.GuardBytes] = {}
        self._layouts: Call | None = None
        self.verdicts: Sequence[OutputVerdict] = ()
        if self._refusal is None and (written := _written(self._live)):
            try:
                with isolation.isolated():
                    self._refusal = refusals.of_writes(self._live)
                    self._keep(written)
            except Exception as error:
                self._refusal = _failure(error)

    def judge(self, result: Any) -> Judgement:
        refusal = self._refusal or refusals.of_tensors(tensors_in(result))
        return refusal or safely(lambda: self._judge(result))

    def values(self) -> dict[str, torch.Tensor]:
        found = descriptions.tensors_of(*self._given)
        return {name: self._copies.get(id(each), each) for name, each in found.items()}

    def describe(self) -> Call:
        call = self._layouts or descriptions.describe(*self._given)
        return descriptions.noting_values(call, self.values())

    def _keep(self, written: Named) -> None:
        live = self._live
        if any(not each.numel() for each in written.values()):  # The call may resize its `out`.
            self._layouts = descriptions.describe(*self._given)
        by_storage: dict[int, dict[str, torch.Tensor]] = {}
        for name, each in written.items():
            by_storage.setdefault(storages.identity(each), {})[name] = each
        kept = [each for each in live.tensors if storages.identity(each) in by_storage]
        device = placing.device_among(kept)
        size = sum(each.numel() * each.element_size() for each in kept)
        place = next((e for e in (device, placing.HOST) if placing.fits(size // 16, e)), None)
        if place is None:
            raise placing.TooLarge
        for each in kept:
            if id(each) not in self._copies:
                own = each.device if place == device else place
                self._copies[id(each)] = each.detach().to(own, copy=True)
        self._before = live.mapped(lambda each: self._copies.get(id(each), each))
        for named in by_storage.values():
            (name, first), views = next(iter(named.items())), list(named.values())
            has_room = storages.of(first).nbytes() > first.numel() * first.element_size()
            # Another process may write to shared memory at any time.
            if has_room and first.numel() and (first.is_cuda or not first.is_shared()):
                self._around[name] = storages.GuardBytes(views)

    def _judge(self, result: Any) -> Judgement:
        live, before = self._live, self._before
        if touched := storages.touched(self._around):
            return outside(touched)
        if functions.is_composite(live.operator.function):
            values, after = self.values(), descriptions.tensors_of(*self._given)
            items = list(before.arguments.items())
            args = tuple(value for _, value in items[: before.positional])
            right = FunctionCall(live.operator.function, args, dict(items[len(args) :]), values)
            run = FunctionRun(right, function_call.results_in(result), after, right, live.name)
            judgement, self.verdicts = _of_function(run, self._budget, before.arguments)
            return judgement
        found = operator.judge(live, before, result, self._budget)
        found = self.verdicts = found if self._item is None else operator.at_item(found, self._item)
        if not found and any(each.numel() for each in live.written):
            return unchecked(Reason.OVERLAP)
        results = tensors_in(operator_results.named(live, result))
        return of_verdicts(found, operator.values_read(before), results)


def before(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    part: random.Random | None = None,
) -> Pending:
    """With `part`, only a part that it picks of a large call is judged."""
    return Pending(function, args, kwargs, Budget(sampler=part))


def judge_whole(*given: Any, **options: Any) -> Judgement:
    """`examine_whole`, for those who need no verdict on each output."""
    return examine_whole(*given, **options).judgement


def examine_whole(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    upstream: Sequence[torch.Tensor | None] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Examined:
    """Runs a function on copies of its arguments, with the gradient of those that require one."""
    wants_grad = torch.is_grad_enabled()

    def judge() -> Examined:
        given = function_call_of(function, args, kwargs)
        if refusal := refusals.of_tensors(given.tensors.values()):
            return Examined(refusal)
        if not placing.fits(sum(each.numel() for each in given.tensors.values()), given.device):
            raise placing.TooLarge
        given = replace(
            given,
            autocast=autocasts[given.device.type],
            differentiated=tuple(
                k for k, v in given.tensors.items() if wants_grad and v.requires_grad
            ),
            draw_upstream=function_call.upstream_for,
            upstream={at: each for at, each in enumerate(upstream or ()) if each is not None},
        )
        found = judge_copy(given)
        faults = found.judgement.faults
        is_of_gradients = faults and all(each.output.startswith(GRADIENT) for each in faults)
        is_open = is_of_gradients or found.judgement.reason is Reason.NEAR_TIES
        milder = milder_values.of(given) if is_open and reference is None else None
        return judge_copy(milder) if milder else found

    def judge_copy(given: FunctionCall) -> Examined:
        return _run_and_judge(given, given.copy_as_laid_out(), reference, Budget())

    autocasts = {device: flags.autocast(device) for device in ("cpu", "cuda")}
    found = safely(judge)
    return found if isinstance(found, Examined) else Examined(found)


def judge_outputs(
    reference: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, got: Any
) -> Judgement:
    """Of what a compiled form of `reference` returned. The arguments are as they were before."""

    def judge() -> Judgement:
        right = function_call_of(reference, args, kwargs)
        right = replace(right, autocast=autocasts[right.device.type])
        run = FunctionRun(right, function_call.results_in(got), {}, keeps_layouts=True)
        return refusals.of_tensors(right.tensors.values()) or _of_function(run, Budget()).judgement

    autocasts = {device: flags.autocast(device) for device in ("cpu", "cuda")}
    return safely(judge)


def judge_call(
    call: Call,
    *,
    seed: int = 0,
    values: Named | None = None,
    margins: bool = True,
    drawn: Drawn | None = None,
    on_return: Callable[[], None] = lambda: None,
) -> Judgement:
    """Rebuilds, runs and judges a call. It is an `ERROR` if the call raises.

    `on_return` is called once it has run, since a later crash is the reference's.
    """
    with isolation.isolated():
        rebuilt = rebuilding.rebuild(call, seed=seed, values=values, margins=margins)
        with rebuilt.flags():
            try:
                judgement = _judge_rebuilt(rebuilt, Budget(is_ample=True, drawn=drawn), on_return)
            except _Raised as raised:
                error = raised.__cause__
                assert error
                outcome = exceptions.outcome_of(error, in_step=True)
                return Judgement(outcome, error=f"{type(error).__name__}: {error}"[:4000])
        touched = rebuilt.margins_touched()
    return outside(touched) if touched else judgement


class _Raised(BaseException):
    """The judged call raised, and not the judge. It passes through `safely`."""


def _raising(run: Callable[[], Any], device: torch.device, on_return: Callable[[], None]) -> Any:
    try:
        result = run()
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
    except Exception as error:
        raise _Raised from error
    on_return()
    return result


def _judge_rebuilt(
    rebuilt: rebuilding.RebuiltCall, budget: Budget, on_return: Callable[[], None]
) -> Judgement:
    call, application = rebuilt.call, rebuilt.live
    if rebuilt.is_one_operator:
        pending = Pending(application.function, application.args, application.kwargs, budget)
        with isolation.same_generators(application.device):
            run = functools.partial(application.function, *application.args, **application.kwargs)
            return pending.judge(_raising(run, torch.device(call.device), on_return))
    given = application.copy_as_laid_out()
    reference = functions.defined_by(call.reference) if call.reference else None
    if call.compiled:
        torch._dynamo.reset()
        reference = reference or application.function
        application = replace(application, function=torch.compile(application.function))
    try:
        return _run_and_judge(
            given, application, reference, budget, is_compiled=call.compiled, on_return=on_return
        ).judgement
    except Exception as error:
        return _failure(error)


def _run_and_judge(
    given: FunctionCall,
    judged: FunctionCall,
    reference: Callable[..., Any] | None,
    budget: Budget,
    *,
    is_compiled: bool | None = None,
    on_return: Callable[[], None] | None = None,
) -> Examined:
    """`given` keeps the arguments as they are, and `judged` is run."""
    is_compiled = reference is not None if is_compiled is None else is_compiled
    with isolation.same_generators(given.device) as has_drawn:
        got = _raising(judged.run, given.device, on_return) if on_return else judged.run()
    if has_drawn:
        return Examined(unchecked(Reason.RANDOM))
    given = replace(given, upstream=dict(judged.upstream))
    path = functions.path_of(given.function)
    tensors, traits = list(given.tensors.values()), traits_of(path or "")
    if refusals.has_open_pivots(traits, tensors):
        return Examined(unchecked(Reason.OPEN_ORDER))
    if traits.has_open_tail and refusals.leaves_a_tail(tensors):
        return Examined(unchecked(Reason.PARTS_ONLY, "it leaves a part of its result unwritten"))
    shares = len({storages.identity(each) for each in tensors}) < len(tensors)
    writes = given.is_in_place or "out" in given.kwargs or not path
    arguments = descriptions.by_parameter(given.function, given.args, given.kwargs)
    places = range(len(got)) if inspect.isbuiltin(given.function) else ()
    run = FunctionRun(
        replace(given, function=reference or given.function),
        got,
        judged.tensors,
        None if is_compiled else given,
        None if reference else path,
        keeps_layouts=is_compiled or (shares and writes) or traits.reads_layout,
        undefined=[f"{RESULT}{at}" for at in places if not traits.defines(at, arguments.get)],
    )
    return _of_function(run, budget, arguments)


def _of_function(
    run: FunctionRun, budget: Budget, arguments: Mapping[str, Any] | None = None
) -> Examined:
    """`arguments` are those of `run.right` by their names, if it may be one of torch's own."""
    with isolation.same_generators(run.right.device) as has_drawn:
        found = pipeline.judge(DefinedFunction(run, budget, arguments or {}))
    if has_drawn:
        return Examined(unchecked(Reason.RANDOM))
    read = [each for key, each in run.right.tensors.items() if key != "out"]
    return Examined(of_verdicts(found, [*read, *run.right.args], [*run.got.values()]), found)


def function_call_of(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> FunctionCall:
    given = descriptions.by_parameter(function, args, kwargs)
    in_place = is_in_place(getattr(function, "__name__", "").partition(".")[0], given)
    tensors = descriptions.tensors_of(function, args, kwargs)
    return FunctionCall(function, tuple(args), kwargs or {}, tensors, is_in_place=in_place)


def safely(judge: Callable[[], _Found]) -> _Found | Judgement:
    try:
        with isolation.isolated():
            return isolation.quietly(judge)
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> Judgement:
    """Of the judge, which says nothing of the call."""
    if placing.is_lack_of_memory(error):
        return unchecked(Reason.TOO_LARGE)
    words = f"{type(error).__name__}: {error}".partition("\n")[0][:160]
    return unchecked(Reason.JUDGE_FAILED, words)


def of_verdicts(
    found: list[OutputVerdict], inputs: list[Any], results: list[torch.Tensor]
) -> Judgement:
    if pipeline.has_fault(found):
        result = mismatch_report.result(found, None, checked=True)
        extent = "\n".join(map(_extent, result.errors))
        wrong = Judgement(Outcome.WRONG, None, result.faults, result.message or "", extent=extent)
        inexact = (each.worst_wrong for each in result.errors if each.name.startswith(EXACT_VALUES))
        return replace(wrong, inexact=next(inexact, None))
    if not any(each.comparison.got.numel() for each in found):
        return unchecked(Reason.EMPTY)
    reasons = (each.unchecked for each in found if each.unchecked)
    why = max(reasons, key=lambda each: each.reason.is_waiver, default=None)
    overflows = not all(map(_is_finite, results)) and all(map(_is_finite, inputs))
    return Judgement(Outcome.INCONCLUSIVE if why else Outcome.PASS, why, overflows=overflows)


def _extent(error: OutputError) -> str:
    if error.first_wrong is None:
        return f"{error.name} {error.fault}: {error.detail}"
    where = f"{error.wrong:,} wrong, the first at {list(error.first_wrong.index)}"
    return f"{error.name} {error.fault}: {where}"


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return value - value == 0
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, (list, tuple)) or all(map(_is_finite, value))
    real = as_real(value.detach())
    if not real.is_floating_point() or magnitudes.is_finite(real):
        return True
    return all(bool(real[window].isfinite().all()) for window in magnitudes.windows(real))


def outside(names: list[str]) -> Judgement:
    faults = tuple(Fault(name, FaultKind.OUTSIDE) for name in names)
    detail = "\n".join(f"{each.output} {each.words}" for each in faults)
    return Judgement(Outcome.WRONG, faults=faults, detail=detail)


def _written(call: OpCall) -> dict[str, torch.Tensor]:
    names = call.written_names
    if functions.is_composite(call.operator.function):  # Their schemas hide these.
        names += tuple(name for name in call.arguments if name.startswith("running_"))
    found = (named_tensors(name, call.arguments.get(name)) for name in names)
    return {name: tensor for named in found for name, tensor in named}
