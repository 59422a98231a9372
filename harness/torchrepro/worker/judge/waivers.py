"""The only code that may soften a fault. A waived output is unchecked, and never right.

A waiver needs a trait of the subject, and covers errors up to a bound that is relative to the
output. A missing result, a wrong dtype and a broken relation are never waived.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.formats import FORMATS, Format
from torchrepro.shared.operators.traits import Family, Kind, Traits
from torchrepro.worker.judge.compare import magnitudes, mismatch_report
from torchrepro.worker.judge.compare.allowance import WORST_FACTOR
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.measurements import Measurements
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.subject import GRADIENT, NoiseModel, Outputs, Subject
from torchrepro.worker.judge.tolerances import TolerancePolicy
from torchrepro.worker.tensors.plain import as_real

_MOST_FROM_TIES = 0.25
"""Of the output as a whole. Beyond it, only runs that choose freely can show that ties do it."""
_SIGN_FLIP = 2.01
_STRAY = 3.0
"""Among millions of elements, one leaves by chance an allowance that a few lanes gave it."""
_TIPPED_REACH, _MOST_UNEXPLAINED = 10.0, 0.25
"""Ties that all fall one way partly cancel in a sum, so some elements seem out of their reach."""
_FEW_ROUNDINGS, _ROUNDINGS_OF_AN_OUTLIER = 50, 4
_MOST_FROM_EQUAL_TERMS, _MOST_FROM_DRAWN_TERMS = 3e-4, 0.25
_MOST_IN_ONE_NARROW_ELEMENT = 0.2
"""In 16 bits, a few of many elements are ill-conditioned, and lose most of their digits."""


@dataclass(frozen=True)
class Evidence:
    """A faulty output, with all that is known of it."""

    found: OutputVerdict
    subject: Subject
    outputs: Outputs
    reference: Reference
    policy: TolerancePolicy
    runs: Measurements

    @property
    def want(self) -> RightValues:
        return self.reference.outputs[self.found.name]

    @property
    def format(self) -> Format:
        return FORMATS[self.policy.path(self.want)]

    @property
    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Its values and the right ones, in float64."""
        got = self.found.comparison.got.double()
        return got, self.found.comparison.right.to(got)

    def has(self, *kinds: FaultKind) -> bool:
        return self.found.verdict.fault in kinds


class Waiver(NamedTuple):
    reason: Reason
    has_trait: Callable[[Evidence], object]
    is_within_bound: Callable[[Evidence], object]


def applied(evidence: Evidence) -> OutputVerdict:
    found = evidence.found
    for each in WAIVERS if not evidence.has(FaultKind.SHAPE) else ():
        if each.has_trait(evidence) and each.is_within_bound(evidence):
            cleared = replace(found.verdict, fault=None)
            return replace(found, verdict=cleared, unchecked=Unchecked(each.reason))
    return found


def _is_within_reach_of_ties(e: Evidence) -> bool:
    if not e.has(FaultKind.OFF, FaultKind.DIFFERS):
        return False
    return (_is_as_small_as_its_ties(e) or _is_like_free_runs(e)) and _lies_near_ties(e)


def _is_as_small_as_its_ties(e: Evidence) -> bool:
    share, (got, right) = e.want.lineage.ties, e.pair
    if e.has(FaultKind.DIFFERS):
        return bool((got != right).double().mean() <= 2 * share)
    most = _SIGN_FLIP if share >= 1 else min(2 * math.sqrt(share), _MOST_FROM_TIES)
    return 0 < e.found.verdict.overall <= most


def _is_like_free_runs(e: Evidence) -> bool:
    name = e.found.name
    if not e.want.lanes or (free := e.runs.free()) is None:
        return False
    own = e.policy.measured(name, e.outputs[name], free.outputs[name]).verdict
    is_stray = own.fault is FaultKind.OFF and own.is_right_as_a_whole and own.used <= _STRAY
    return is_stray or not own.fault


def _lies_near_ties(e: Evidence) -> bool:
    """Ties explain only the elements that move when they are tipped, where that can be tried."""
    _, right = e.pair
    reach = torch.zeros_like(right)
    for sign in (1, -1):
        tipped = e.runs.tipped(sign)
        want = tipped and tipped.outputs[e.found.name]
        if not want or want.lineage.ties or want.values.shape != right.shape:
            return True
        reach += (want.values.to(right) - right).abs_().nan_to_num_(math.inf)
    errors = mismatch_report.wrong_elements(e.found)
    far = errors * (errors > _TIPPED_REACH * reach)
    return magnitudes.sum_of_squares(far) <= _MOST_UNEXPLAINED * magnitudes.sum_of_squares(errors)


def _has_unseen_rounding(e: Evidence) -> bool:
    return e.want.lacks_its_noise or bool(e.policy.unseen_formats(e.reference))


def _is_within_the_fixed_limit(e: Evidence) -> bool:
    """Noise on a compiler's source or on one run is a rough guide, and must be nearly met too."""
    model, name, own = e.subject.noise_model, e.found.name, e.found.verdict
    is_near = e.has(FaultKind.OFF) and not own.is_plainly_off
    is_near &= own.used <= _STRAY or own.worst <= _MOST_IN_ONE_NARROW_ELEMENT
    if model is NoiseModel.ONE_RUN:
        return is_near
    if model is NoiseModel.SOURCE and not (is_near or e.want.lacks_its_noise):
        return False
    unseen = e.policy.unseen_formats(e.reference)
    fixed = e.policy.fixed(name, e.outputs[name], e.want, unseen)
    return not fixed.verdict.fault or (e.want.lacks_its_noise and _is_beside_outliers(e, fixed))


def _is_beside_outliers(e: Evidence, fixed: OutputVerdict) -> bool:
    """A product's terms are as large as the outliers of its row or column, even where they cancel.

    Only a measurement shows their size, and a language model's last layer leaves no room for one.
    """
    is_stray = fixed.verdict.fault is FaultKind.OFF and fixed.verdict.is_right_as_a_whole
    if not (is_stray and any(each.is_product for each in e.subject.operators)):
        return False
    sizes, errors = magnitudes.finite_size(e.want.values), mismatch_report.wrong_elements(fixed)
    most = _ROUNDINGS_OF_AN_OUTLIER * e.format.roundoff
    for axis in range(sizes.dim()):
        errors = errors * (errors > most * sizes.amax(axis, keepdim=True).to(errors))
    return not errors.any()


def _sums(e: Evidence) -> bool:
    return any(map(_is_a_sum, e.subject.operators))


def _is_a_sum(operator: Traits) -> bool:
    return operator.kind in (Kind.PRODUCT, Kind.GENERAL)


def _wide_roundoff(e: Evidence) -> float:
    return min(e.format.roundoff, FORMATS["float32"].roundoff)


def _is_a_few_roundings_off(e: Evidence) -> bool:
    most = _FEW_ROUNDINGS * _wide_roundoff(e)
    return e.has(FaultKind.OFF) and mismatch_report.error_size(e.found) <= most


def _is_within_a_rounding_a_term(e: Evidence) -> bool:
    """Such a sum's error grows with its length, where the allowance grows with the root of it."""
    if not e.has(FaultKind.OFF):
        return False
    repeats = max(map(_longest_constant_axis, e.subject.inputs.values()), default=0)
    if any(each.family is Family.EMBEDDING for each in e.subject.operators):
        indices = (x for x in e.subject.inputs.values() if x.dtype in (torch.int32, torch.int64))
        repeats = max([repeats, *(x.numel() // len(x.unique()) for x in indices if x.numel())])
    most = min(repeats * _wide_roundoff(e), _MOST_FROM_EQUAL_TERMS)
    if e.subject.drawn:
        most = min(repeats * e.format.roundoff, _MOST_FROM_DRAWN_TERMS)
    return mismatch_report.error_size(e.found) <= most


def _longest_constant_axis(x: torch.Tensor) -> int:
    axes = (axis for axis in range(x.dim()) if x.size(axis) > 1 and _is_constant(x, axis))
    return max(map(x.size, axes), default=0) if x.is_floating_point() or x.is_complex() else 0


def _is_constant(x: torch.Tensor, axis: int) -> bool:
    return bool((x == x.narrow(axis, 0, 1)).all())


def _rounds_to_levels(e: Evidence) -> bool:
    dtype, operators = e.outputs[e.found.name].dtype, e.subject.operators
    if dtype in (torch.float16, torch.bfloat16):  # It finds a value's bin in those 16 bits.
        return any(each.counts_bins for each in operators)
    return dtype is torch.uint8 and any(each.blends_pixels for each in operators)


def _is_one_level_off(e: Evidence) -> bool:
    got, right = e.pair
    if e.has(FaultKind.DIFFERS):
        return bool((got - right).abs().max() <= 1)
    counted, owed = got.flatten().cumsum(0), right.flatten().cumsum(0)
    is_near = (counted[1:] >= owed[:-1]) & (counted[:-1] <= owed[1:])
    return bool(counted[-1] == owed[-1] and is_near.all())


def _holds_stored_values(e: Evidence) -> bool:
    """Each wrong element holds a value that the call stores, and had a rival for its place."""
    values = e.has(FaultKind.OFF, FaultKind.DIFFERS) and e.subject.stored_values()
    if not values:
        return False
    is_wrong = mismatch_report.wrong_elements(e.found) > 0
    got, right = (each[is_wrong] for each in e.pair)
    stored, lost = (as_real(each).to(got) for each in values)
    had_a_rival = torch.isin(got, lost) | torch.isin(right, lost)
    return bool((had_a_rival & torch.isin(got, stored) & torch.isin(right, stored)).all())


def _expanded_axes(e: Evidence) -> list[int]:
    name = e.found.name
    x = e.subject.inputs.get(name.removeprefix(GRADIENT)) if name.startswith(GRADIENT) else None
    return [] if x is None else [at for at in range(x.dim()) if x.size(at) > 1 and not x.stride(at)]


def _has_the_right_sum(e: Evidence) -> bool:
    got, right = e.pair
    if not (even := [axis for axis in _expanded_axes(e) if _is_constant(got, axis)]):
        return False
    terms = right.abs().sum(even)
    return bool(((got - right).sum(even).abs() <= e.format.limit * (terms + terms.mean())).all())


def _follows_an_overflow(e: Evidence) -> bool:
    """One of torch's own functions must keep its forward pass in range, if its result is.

    A plain product cannot, if the program gave it factors whose terms overflow.
    """
    is_asked_for = e.found.name.startswith(GRADIENT) or e.subject.noise_model is NoiseModel.SOURCE
    is_asked_for |= {each.is_product for each in e.subject.operators if _is_a_sum(each)} == {True}
    if not (is_asked_for and e.has(FaultKind.INF, FaultKind.NAN)):
        return False
    # A case may be there to show an overflow inside a formula, so it must return the overflow.
    others = (each.values for name, each in e.outputs.items() if name != e.found.name)
    return bool(e.subject.operators) or any(each.isinf().any() for each in others)


def _is_lost_only_to_the_overflow(e: Evidence) -> bool:
    """The reference loses the same elements once its values are held to their dtypes' ranges."""
    if e.found.verdict.used > 1 or (limited := e.runs.in_range()) is None:
        return False
    got = e.found.comparison.got
    want = limited.outputs[e.found.name].values.to(got)
    return want.shape == got.shape and not (want.isfinite() & ~got.isfinite()).any()


def _is_slight(e: Evidence) -> bool:
    """Among millions of calls, some results of few elements cancel to almost nothing by chance."""
    if not e.has(FaultKind.OFF):
        return False
    (got, right), row = e.pair, e.format
    overall = row.large_limit * min(1 + 8 / math.sqrt(got.numel()), 3)
    one = _MOST_IN_ONE_NARROW_ELEMENT if row.bits <= 16 else WORST_FACTOR * row.large_limit
    is_small = magnitudes.rms(got - right) <= overall * magnitudes.rms(right)
    return is_small and e.found.verdict.worst <= one


def _is_ill_posed(e: Evidence) -> bool:
    """It has repeated values, or is the gradient of a result that is NaN, which has none."""
    if e.has(FaultKind.LACKS_NAN) and e.found.name.startswith(GRADIENT) and e.subject.operators:
        results = (v for k, v in e.reference.outputs.items() if not k.startswith(GRADIENT))
        is_lost = e.want.values.isnan() & ~e.found.comparison.got.isnan().to(e.want.values.device)
        if any(_are_nan_at(each.values, is_lost) for each in results):
            return True
    inputs = e.subject.inputs.values() if e.subject.drawn else ()
    return any(size > 1 and not step for x in inputs for size, step in zip(x.shape, x.stride()))


def _are_nan_at(values: torch.Tensor, where: torch.Tensor) -> bool:
    return values.shape == where.shape and bool(values[where].isnan().all())


def _is_wrong_in_any_layout(e: Evidence) -> bool:
    """Equal values make a matrix singular and a variance zero, where float64 is no guide."""
    if e.has(FaultKind.LACKS_NAN):
        return e.found.verdict.used <= 1
    return bool(e.subject.drawn and e.found.name in e.subject.drawn.wrong_when_dense())


WAIVERS = (
    Waiver(Reason.NEAR_TIES, lambda e: e.want.lineage.ties, _is_within_reach_of_ties),
    Waiver(Reason.UNMODELLED_ROUNDING, _has_unseen_rounding, _is_within_the_fixed_limit),
    Waiver(Reason.FEW_ROUNDINGS, _sums, _is_a_few_roundings_off),
    Waiver(Reason.EQUAL_TERMS, _sums, _is_within_a_rounding_a_term),
    Waiver(Reason.NEXT_LEVEL, _rounds_to_levels, _is_one_level_off),
    Waiver(
        Reason.REPEATED_INDICES,
        lambda e: any(each.stores_by_index for each in e.subject.operators),
        _holds_stored_values,
    ),
    Waiver(Reason.SHARED_GRADIENT, _expanded_axes, _has_the_right_sum),
    Waiver(Reason.FORCED_OVERFLOW, _follows_an_overflow, _is_lost_only_to_the_overflow),
    Waiver(Reason.SLIGHT_ERROR, lambda e: e.subject.drawn, _is_slight),
    Waiver(Reason.ILL_POSED, _is_ill_posed, _is_wrong_in_any_layout),
)
