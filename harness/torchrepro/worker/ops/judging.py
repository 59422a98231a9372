"""Judging single calls in this process: a program's live ones, and rebuilt ones."""

from __future__ import annotations

import functools
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call, Site, is_in_place
from torchrepro.shared.calls.judgements import Judgement, worst_order
from torchrepro.shared.operators.traits import Kind
from torchrepro.shared.protocol import Fault, FaultKind, Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.cases import exceptions
from torchrepro.worker.cases.make import Make
from torchrepro.worker.judge import applications, open_results, single_calls, whole_calls
from torchrepro.worker.judge.applications import Application
from torchrepro.worker.judge.calls import op_call, operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import findings, magnitudes, verdict
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.open_results import IN_ANY_ORDER, ORDER_IS_OPEN
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.whole_calls import Whole
from torchrepro.worker.ops import descriptions, functions, rebuilding
from torchrepro.worker.ops.arguments import NotRecordable
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real
from torchrepro.worker.tensors.trees import named_tensors, tensors_in

Named = Mapping[str, torch.Tensor]

RANDOM = "random"
NAN_IN_FLOAT64 = "NaN in float64 too"
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")
_NO_VALUES = re.compile(
    r"(^|_)empty(_|$)|^_local_scalar_dense$|^_?assert|^_use_|_choice$"
    r"|_check_errors$|^_cudnn_(rnn_flatten_weight|init_dropout_state)$"
    r"|^_efficientzerotensor$|^_pin_memory$"
)
_READS_LAYOUTS = re.compile(r"as_strided|_reshape_alias|^resize|^set_|^view_dtype")
_HUGE = 1e308
# Given float64, cuDNN's attention returns garbage, and the others raise.
_NO_REFERENCE = re.compile(
    r"^_(flash|efficient|cudnn)_attention|attention_overrideable|^_cudnn_ctc"
)


@functools.cache
def computes(function: Any) -> bool:
    """False for an operator that makes a view or empty memory, or only answers a question."""
    operator = op_call.describe(function)
    if operator.kind is Kind.VIEW or _NO_VALUES.search(operator.name):
        return False
    return "Tensor" in str(function._schema)


def is_collective(function: Any) -> bool:
    return function._schema.name.partition("::")[0] in _COLLECTIVES


def why_unchecked(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> str | None:
    """Of an overload, if that can be said before it runs."""
    call = OpCall.bind(function, args, kwargs)
    namespace = function._schema.name.partition("::")[0]
    if namespace != "aten":
        return "a collective" if is_collective(function) else "a custom operator"
    if call.kind is Kind.RANDOM or call.draws_dropout:
        return RANDOM
    if _NO_REFERENCE.search(call.name):
        return "it has no float64 form"
    if call.name in IN_ANY_ORDER or open_results.has_open_pivots(call.name, call.tensors):
        return ORDER_IS_OPEN
    if _READS_LAYOUTS.search(call.name):
        return "its results depend on its input's layout"
    return _why_not_plain(call.tensors)


class Pending:
    """An overload that is about to run."""

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        is_patient: bool,
        part: random.Random | None = None,
    ) -> None:
        self._part = part
        self._given = (function, args, kwargs)
        self._live = self._before = OpCall.bind(function, args, kwargs)
        self._is_patient = is_patient
        self._why = why_unchecked(function, args, kwargs)
        self._copies: dict[int, torch.Tensor] = {}
        self._around: dict[str, storages.GuardBytes] = {}
        self._layouts: Call | None = None
        if self._why is None and (written := _written(self._live)):
            try:
                with isolation.isolated():
                    self._keep(written)
            except Exception as error:
                self._why = _reason(error)

    def judge(self, result: Any) -> Judgement:
        if why := self._why or _why_not_plain(tensors_in(result)):
            return Judgement(Outcome.PASS, why)
        return _safely(lambda: self._judge(result))

    def values(self) -> dict[str, torch.Tensor]:
        found = descriptions.tensors_of(*self._given)
        return {name: self._copies.get(id(each), each) for name, each in found.items()}

    def describe(self, site: Site | None = None) -> Call:
        call = self._layouts or descriptions.describe(*self._given)
        return descriptions.noting_values(replace(call, site=site), self.values())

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
            return _outside(touched)
        if functions.is_composite(live.operator.function):
            values, after = self.values(), descriptions.tensors_of(*self._given)
            items = list(before.arguments.items())
            args = tuple(value for _, value in items[: before.positional])
            right = Application(live.operator.function, args, dict(items[len(args) :]), values)
            named = applications.results_in(result)
            return _of_whole(Whole(right, named, after, right.copy_as_laid_out, live.name))
        got = operator_results.named(live, result)
        results = tensors_in(list(got.values()))
        device = placing.device_among([*live.tensors, *results])
        found = single_calls.judge(
            before, got, result, device, is_patient=self._is_patient, part=self._part
        )
        judgement = _judgement(live.name, found, _read(before), results)
        if judgement.outcome is Outcome.WRONG and _writes_over_an_input(live):
            return Judgement(
                Outcome.PASS, "its output overlaps an input, which torch leaves undefined"
            )
        return judgement


def before(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    part: random.Random | None = None,
) -> Pending:
    """With `part`, only a part that it picks of a large call is judged."""
    return Pending(function, args, kwargs, is_patient=False, part=part)


def judge_whole(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    upstream: Sequence[torch.Tensor | None] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Judgement:
    """Runs a function on copies of its arguments, with the gradient of those that require one."""
    wants_grad = torch.is_grad_enabled()

    def judge() -> Judgement:
        given = _application(function, args, kwargs)
        if why := _why_not_plain(given.tensors.values()):
            return Judgement(Outcome.PASS, why)
        if not placing.fits(sum(each.numel() for each in given.tensors.values()), given.device):
            raise placing.TooLarge
        make = Make()
        given = replace(
            given,
            autocast=autocasts[given.device.type],
            differentiated=tuple(
                k for k, v in given.tensors.items() if wants_grad and v.requires_grad
            ),
            draw_upstream=lambda _, result: make.cotangent(result),
            upstream={at: each for at, each in enumerate(upstream or ()) if each is not None},
        )
        return _run_and_judge(given, given.copy_as_laid_out(), reference, is_patient=False)

    autocasts = {device: flags.autocast(device) for device in ("cpu", "cuda")}
    return _safely(judge)


def judge_outputs(
    reference: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, got: Any
) -> Judgement:
    """Of what a compiled form of `reference` returned. The arguments are as they were before."""

    def judge() -> Judgement:
        right = _application(reference, args, kwargs)
        right = replace(right, autocast=autocasts[right.device.type])
        if why := _why_not_plain(right.tensors.values()):
            return Judgement(Outcome.PASS, why)
        return _of_whole(Whole(right, applications.results_in(got), {}, keeps_layouts=True))

    autocasts = {device: flags.autocast(device) for device in ("cpu", "cuda")}
    return _safely(judge)


def judge_call(
    call: Call, *, seed: int = 0, values: Named | None = None, margins: bool = True
) -> Judgement:
    """Rebuilds, runs and judges a call. It is an `ERROR` if the call raises."""
    with isolation.isolated():
        rebuilt = rebuilding.rebuild(call, seed=seed, values=values, margins=margins)
        with rebuilt.flags():
            try:
                judgement = _judge_rebuilt(rebuilt)
            except _Raised as raised:
                error = raised.__cause__
                assert error
                outcome = exceptions.outcome_of(error, in_step=True)
                return Judgement(outcome, error=f"{type(error).__name__}: {error}"[:4000])
        touched = rebuilt.margins_touched()
    return _outside(touched) if touched else judgement


class _Raised(BaseException):
    """The judged call raised, and not the judge. It passes through `_safely`."""


def _raising(run: Callable[[], Any], device: torch.device) -> Any:
    try:
        result = run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except Exception as error:
        raise _Raised from error
    return result


def _judge_rebuilt(rebuilt: rebuilding.Rebuilt) -> Judgement:
    call, application = rebuilt.call, rebuilt.application
    if rebuilt.is_one_operator:
        pending = Pending(rebuilt.function, rebuilt.args, rebuilt.kwargs, is_patient=True)
        with isolation.same_generators(application.device):
            run = functools.partial(rebuilt.function, *rebuilt.args, **rebuilt.kwargs)
            return pending.judge(_raising(run, torch.device(call.device)))
    given = application.copy_as_laid_out()
    reference = functions.defined_by(call.reference) if call.reference else None
    if call.compiled:
        torch._dynamo.reset()
        reference = reference or application.function
        application = replace(application, function=torch.compile(application.function))
    try:
        return _run_and_judge(
            given, application, reference, is_patient=True, is_compiled=call.compiled
        )
    except Exception as error:
        return Judgement(Outcome.PASS, _reason(error))


def _run_and_judge(
    given: Application,
    judged: Application,
    reference: Callable[..., Any] | None,
    *,
    is_patient: bool,
    is_compiled: bool | None = None,
) -> Judgement:
    """`given` keeps the arguments as they are, and `judged` is run."""
    is_compiled = reference is not None if is_compiled is None else is_compiled
    with isolation.same_generators(given.device) as has_drawn:
        got = _raising(judged.run, given.device) if is_patient else judged.run()
    if has_drawn:
        return Judgement(Outcome.PASS, RANDOM)
    given = replace(given, upstream=dict(judged.upstream))
    path = functions.path_of(given.function)
    operator = path and Call(path, "", {}, {}).name
    tensors = list(given.tensors.values())
    if open_results.has_open_pivots(operator or "", tensors):
        return Judgement(Outcome.PASS, ORDER_IS_OPEN)
    shares = len({storages.identity(each) for each in tensors}) < len(tensors)
    writes = given.is_in_place or "out" in given.kwargs or not operator
    whole = Whole(
        replace(given, function=reference or given.function),
        got,
        judged.tensors,
        None if is_compiled else given.copy_as_laid_out,
        None if reference else operator,
        keeps_layouts=is_compiled
        or (shares and writes)
        or bool(_READS_LAYOUTS.search(operator or "")),
        is_patient=is_patient,
    )
    found = _of_whole(whole, operator)
    evenly = [open_results.is_shared_evenly(e.output, got, given.tensors) for e in found.faults]
    if evenly and all(evenly):
        return Judgement(Outcome.PASS, "a gradient's shares along an expanded axis are left open")
    return found


def _of_whole(whole: Whole, name: str | None = None) -> Judgement:
    """`name` is its operator's, even if it is compiled."""
    with isolation.same_generators(whole.right.device) as has_drawn:
        found = whole_calls.judge(whole)
    if has_drawn:
        return Judgement(Outcome.PASS, RANDOM)
    read = [each for key, each in whole.right.tensors.items() if key != "out"]
    name = name or whole.operator or ""
    return _judgement(name, found, [*read, *whole.right.args], [*whole.got.values()])


def _application(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Application:
    given = descriptions.by_parameter(function, args, kwargs)
    in_place = is_in_place(getattr(function, "__name__", "").partition(".")[0], given)
    tensors = descriptions.tensors_of(function, args, kwargs)
    return Application(function, tuple(args), kwargs or {}, tensors, is_in_place=in_place)


def _safely(judge: Callable[[], Judgement]) -> Judgement:
    try:
        with isolation.isolated():
            return judge()
    except Exception as error:
        return Judgement(Outcome.PASS, _reason(error))


def _reason(error: Exception) -> str:
    if isinstance(error, placing.TooLarge) or "out of memory" in str(error):
        return str(placing.TooLarge())
    words = f"{type(error).__name__}: {error}".partition("\n")[0][:160]
    return f"its reference could not be computed ({words})"


def _judgement(
    name: str, found: list[Finding], inputs: list[Any], results: list[torch.Tensor]
) -> Judgement:
    if faulty := [each for each in found if each.verdict.fault]:
        result = findings.result(found, None, checked=True)
        order = worst_order(result.faults)
        if why := open_results.why_rounding(name, faulty, order, tensors_in(inputs)):
            return Judgement(Outcome.PASS, why)
        largest = max(map(_largest_error, faulty))
        overall = max(each.verdict.overall for each in faulty)
        judgement = Judgement(Outcome.WRONG, None, result.faults, result.message or "")
        return replace(judgement, largest_error=largest, overall_error=min(overall, _HUGE))
    why = next((each.unchecked for each in found if each.unchecked), None)
    if not any(each.comparison.got.numel() for each in found):
        why = "it has no elements, so nothing was compared"
    elif why and why.startswith("NaN in float64"):
        why = NAN_IN_FLOAT64
    overflows = not all(map(_is_finite, results)) and all(map(_is_finite, inputs))
    return Judgement(Outcome.PASS, why, overflows=overflows)


def _largest_error(found: Finding) -> float:
    if found.verdict.fault is not FaultKind.OFF:
        return _HUGE
    parts = [
        (e.error.abs().max().item(), e.size.max().item()) for e in verdict.parts(found.comparison)
    ]
    errors, sizes = zip(*parts)
    return float(min(max(errors) / max(*sizes, 1.0), _HUGE))


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return value - value == 0
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, (list, tuple)) or all(map(_is_finite, value))
    real = as_real(value.detach())
    if not real.is_floating_point() or magnitudes.is_finite(real):
        return True
    return all(bool(real[window].isfinite().all()) for window in magnitudes.windows(real))


def _outside(names: list[str]) -> Judgement:
    faults = tuple(Fault(name, FaultKind.OUTSIDE) for name in names)
    detail = "\n".join(f"{each.output} {each.words}" for each in faults)
    return Judgement(Outcome.WRONG, faults=faults, detail=detail, largest_error=_HUGE)


def _why_not_plain(tensors: Iterable[torch.Tensor]) -> str | None:
    try:
        for each in tensors:
            descriptions.check_plain(each)
    except NotRecordable as error:
        return f"it works on {error}"
    return None


def _written(call: OpCall) -> dict[str, torch.Tensor]:
    names = call.written_names
    if functions.is_composite(call.operator.function):  # Their schemas hide these.
        names += tuple(name for name in call.arguments if name.startswith("running_"))
    found = (named_tensors(name, call.arguments.get(name)) for name in names)
    return {name: tensor for named in found for name, tensor in named}


def _read(call: OpCall) -> list[Any]:
    overwritten = set(call.written_names) - set(operator_results.updated(call))
    return [value for name, value in call.arguments.items() if name not in overwritten]


def _writes_over_an_input(call: OpCall) -> bool:
    """An elementwise operator may write each element where it read it."""
    read = tensors_in([v for name, v in call.arguments.items() if name not in call.written_names])
    is_elementwise = call.traits.is_pointwise
    return any(
        storages.overlap(written, each)
        and not (is_elementwise and storages.is_same_view(written, each))
        for written in call.written
        for each in read
    )
