"""Running torch's own formulas, backward ones too, with digits and exponents to spare.

Tensors stay float64. A number that float64 cannot hold is kept in a table, and an element holds its
key, so views, copies and autograd work as ever. Other operators are decomposed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.compare.verdict import Comparison, judge
from torchrepro.worker.judge.function_call import RESULT, FunctionCall
from torchrepro.worker.judge.oracles import cross_checks, exact_values
from torchrepro.worker.judge.oracles.formulas import elementary, exact
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.tensors.trees import tensors_in

MOST_ELEMENTS = 64
"""Of an argument or a result. A program that has so few reads each of them."""
_BITS = 1200
"""A term that is float64's smallest number survives beside 1."""
_MOST_EXPONENT = 20_000
_MOST_STEPS = 20_000
_KEY = 1.2345678912345e-290
_ROUNDINGS = 8
_MOST_LOST, _MOST_MOVED = 0.25, 0.05
_FAR, _SETTLED = (1e30, 1e70, 1e150), 1e-12


class _NoExactForm(Exception):
    pass


def fits(tensors: list[torch.Tensor]) -> bool:
    return all(0 < each.numel() <= MOST_ELEMENTS and not each.is_complex() for each in tensors)


def is_given_a_nan(call: FunctionCall) -> bool:
    """A function has no derivative there, and sound formulas take either side of a comparison."""
    return any(each.isnan().any() for each in call.tensors.values())


def lost_results(
    call: FunctionCall, got: torch.Tensor, *, counts_zeros: bool
) -> list[OutputVerdict]:
    """Of float64's results that are not finite, or all zero, as a model's may well be."""
    if got.dtype != torch.float64 or not fits([got, *call.tensors.values()]):
        return []
    is_suspect = not got.isfinite().all() or (counts_zeros and not got.any())
    return wrong_elements(call, {RESULT: got}) if is_suspect else []


def lost_limits(call: FunctionCall, got: torch.Tensor) -> list[OutputVerdict]:
    """NaN where one argument of a special function is infinite, though it has a limit there."""
    floats = [each for each in call.tensors.values() if each.is_floating_point()]
    if not floats or not magnitudes.has_nan(got):
        return []
    if torch.broadcast_tensors(*floats)[0].shape != got.shape:
        return []

    def at(far: float) -> torch.Tensor:
        near = call.copy(lambda x: x.double().clamp(-far, far) if x.is_floating_point() else x)
        return near.forward()[RESULT]

    first, second, last = map(at, _FAR)
    settles = ((first - last).abs() < _SETTLED) & ((second - last).abs() < _SETTLED)
    grows = (first.abs() > 1) & (second / first > 2) & (last / second > 2)
    grows |= first.isinf() & (first == last)
    limit = torch.where(settles, last, last * torch.inf)
    is_far = sum(each.isinf() for each in floats) == 1
    return verdicts(RESULT, got, limit, got.isnan() & is_far & (settles | grows))


def wrong_elements(call: FunctionCall, got: Named) -> list[OutputVerdict]:
    """Those that overflow, are NaN or have lost a quarter, where the right number fits the dtype.

    It must also stay put as the arguments are rounded, or it is only what cancellation has left.
    """
    if is_given_a_nan(call):
        return []
    right, found = run(call), []
    nearby = functools.cache(lambda: [run(_rounded(call, seed)) for seed in (1, -1, 2, -2)])
    for name in got.keys() & right.keys():
        own, want = got[name].detach().cpu(), right[name]
        if not own.is_floating_point() or own.shape != want.shape:
            continue
        is_off = (own - want).abs() > _MOST_LOST * want.abs()
        is_off &= want.abs() >= torch.finfo(own.dtype).tiny
        is_wrong = (is_off | ~own.isfinite()) & want.to(own.dtype).isfinite()
        for other in nearby() if is_wrong.any() else ():
            moved = (other.get(name, want * torch.nan) - want).abs()
            is_wrong &= torch.where(own.isfinite(), moved <= _MOST_MOVED * want.abs(), moved >= 0)
        if own.dtype != torch.float64 and own[is_wrong].isfinite().all():
            # Every saturated activation has lost a tail in these formats.
            is_wrong &= _largest((own - want)[is_wrong]) > _MOST_LOST * _largest(want)
        found += verdicts(name, own, want, is_wrong)
    return found if found and _is_the_same_function(call) else []


def verdicts(
    name: str, got: torch.Tensor, right: torch.Tensor, is_wrong: torch.Tensor
) -> list[OutputVerdict]:
    """On the elements that an oracle has picked. The others pass as they are."""
    if not is_wrong.any():
        return []
    exactly = Allowance(lambda size, _: size * 1e-3 + 5e-324)
    right = torch.where(is_wrong, right.to(got.device), got)
    compared = Comparison(got, right, exactly, _largest(right[is_wrong]) or 1.0)
    return [OutputVerdict(name, compared, judge(compared), 0.0)]


def run(call: FunctionCall) -> dict[str, torch.Tensor]:
    """Its results and gradients, rounded to float64. There are none if it has no exact form."""
    copy = call.copy(lambda each: placing.wide(each.detach(), placing.HOST))
    if m := exact_values.arithmetic(_BITS):
        with contextlib.suppress(_NoExactForm):
            with _ExactRun(m) as mode:
                results = replace(copy, autocast=None).run()
            return {name: mode.rounded(each) for name, each in results.items()}
    return {}


def _largest(x: torch.Tensor) -> float:
    return float(magnitudes.finite_size(x).max()) if x.numel() else 0.0


def _is_the_same_function(call: FunctionCall) -> bool:
    """Some decompositions differ from their kernels, which values near 1 show."""
    generator = torch.Generator().manual_seed(0)

    def tamed(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        wide = placing.wide(x.detach(), placing.HOST)
        sizes = torch.empty_like(wide).uniform_(0.1, 0.9, generator=generator) + (wide.abs() > 1)
        return (wide.sign() * sizes).to(x.device)

    tame = replace(call.copy(tamed), autocast=None)
    own, right = tame.copy(torch.clone).run(), run(tame)
    return own.keys() == right.keys() and all(
        torch.allclose(own[name].cpu(), each, 1e-5, 1e-7, True) for name, each in right.items()
    )


def _rounded(call: FunctionCall, seed: int) -> FunctionCall:
    """A seed and its negative move each element opposite ways, and so to both sides of a kink."""
    generator = torch.Generator().manual_seed(abs(seed))

    def moved(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        step = _ROUNDINGS * torch.finfo(x.dtype).eps * (1 if seed > 0 else -1)
        wide = x.detach().cpu().double()
        values, places = wide.unique(return_inverse=True)  # Equal ones stay equal.
        noise = torch.empty_like(values).normal_(generator=generator)[places]
        is_a_label = (wide.abs() == 1) & (not x.requires_grad)
        return torch.where(is_a_label, wide, wide * (1 + step * noise))

    return call.copy(moved)


class _ExactRun(DispatchMode):
    def __init__(self, m: Any) -> None:
        super().__init__()
        self._m, self._steps = m, 0
        self._numbers: dict[float, Any] = {}
        self._decomposing: list[Any] = []

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        values = [float(each) for each in self._values(x)]
        return (
            torch.tensor(values, dtype=x.dtype, device="cpu").view(x.shape)
            if x.is_floating_point()
            else x
        )

    def handle(self, call: OpCall) -> Any:
        try:
            return self._exactly(call)
        except Exception as error:  # As for an option that a form lacks.
            raise _NoExactForm from error

    def _exactly(self, call: OpCall) -> Any:
        name, m = call.name, self._m
        if call.traits.gives_number:
            return self.rounded(call.tensors[0]).item()
        is_a_move = name in elementary.MOVES and not (
            call.given("reduce") or call.given("accumulate")
        )
        if call.kind is Kind.CONSTANT or is_a_move or not call.floats:
            result = call.run()
            is_cast = call.kind is Kind.CAST and result.dtype != torch.float64
            if call.kind is Kind.RANDOM or (is_cast and call.floats):
                raise _NoExactForm
            return result
        if any(each.dtype != torch.float64 for each in call.floats):  # It could hold no key.
            raise _NoExactForm
        if form := elementary.OF_EACH.get(name) or elementary.COMPARISONS.get(name):
            result = self._of_each(call, lambda row: form(m, *row.values()))
        elif (definition := exact.OF_REALS.get(name)) and call.traits.is_pointwise:
            result = self._of_each(call, lambda row: _defined(m, definition, row))
        elif name in elementary.OF_ROWS or name in elementary.SCANS:
            result = self._of_rows(call)
        else:
            return self._decomposed(call)
        return call.written[0].copy_(result) if call.written else result

    def _decomposed(self, call: OpCall) -> Any:
        function = call.operator.function
        if function in self._decomposing:
            raise _NoExactForm
        self._decomposing.append(function)
        try:
            with self:
                plain = getattr(function, "impl_aten", None)  # It is one of the prims.
                if call.operator.has_kernel("CompositeImplicitAutograd"):
                    plain = function.decompose
                result = call.run(plain) if plain else cross_checks.decomposed(call)
            if result is NotImplemented:
                raise _NoExactForm
            return result
        finally:
            self._decomposing.pop()

    def _of_each(self, call: OpCall, form: Callable[[dict[str, Any]], Any]) -> torch.Tensor:
        given = {k: call.given(k) for k in call.operator.parameters if k not in call.operator.outs}
        shape = torch.broadcast_tensors(*tensors_in(given))[0].shape
        columns = [
            self._read(v.expand(shape)) if isinstance(v, torch.Tensor) else [v] * shape.numel()
            for v in given.values()
        ]
        values = [self._safely(form, dict(zip(given, row))) for row in zip(*columns)]
        if call.name in elementary.COMPARISONS:
            return torch.tensor(values, dtype=torch.bool, device="cpu").view(shape)
        return self._written(values).view(shape)

    def _of_rows(self, call: OpCall) -> torch.Tensor:
        x, dim = call.tensors[0], call.given("dim")
        whole = torch.atleast_1d(x)
        axes = [e % whole.dim() for e in ([dim] if isinstance(dim, int) else dim or ())]
        axes = axes or list(range(whole.dim()))
        ends = list(range(-len(axes), 0))
        moved = whole.movedim(axes, ends)
        rows = [self._read(row) for row in moved.reshape(-1, moved.shape[ends[0] :].numel())]
        if scan := elementary.SCANS.get(call.name):
            values = self._written([each for row in rows for each in scan(self._m, row)])
            return values.view(moved.shape).movedim(ends, axes).reshape(x.shape)
        known = ("self", "dim", "keepdim", "dtype")
        options = {k: v for k, v in call.arguments.items() if k not in known}
        form = functools.partial(elementary.OF_ROWS[call.name], self._m, **options)
        return self._written([self._safely(form, row) for row in rows]).view(call.run().shape)

    def _safely(self, form: Callable[[Any], Any], given: Any) -> Any:
        try:
            return form(given)
        except (ZeroDivisionError, ValueError):  # It is at a pole.
            return self._m.nan

    def _read(self, x: torch.Tensor) -> list[Any]:
        self._steps += x.numel()
        if self._steps > _MOST_STEPS:
            raise _NoExactForm
        return list(map(self._m.mpf, self._values(x)))

    def _values(self, x: torch.Tensor) -> list[Any]:
        keys = [0.0] * x.numel() if x._is_zerotensor() else x.flatten().tolist()
        return [self._numbers.get(each, each) for each in keys]

    def _written(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(list(map(self._key, values)), dtype=torch.float64, device="cpu")

    def _key(self, value: Any) -> float:
        m = self._m
        if value is None or value.imag or m.isnan(value):
            return torch.nan
        if m.isinf(value) or float(value) == value:
            return float(value)
        if abs(exponent := m.mag(value)) > _MOST_EXPONENT:
            return 0.0 if exponent < 0 else torch.nan
        self._numbers[key := _KEY * (len(self._numbers) + 1)] = value
        return key


def _defined(m: Any, definition: exact.Definition, row: dict[str, Any]) -> Any:
    """Special functions are slow with so many digits, and their definitions cancel nothing."""
    given = {"x" if k == "self" else k: v for k, v in row.items() if v is not None}
    with m.workprec(exact_values.BITS):
        return definition(m, **given)
