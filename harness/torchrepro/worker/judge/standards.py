"""Which allowance each output is held to, and when meeting it proves nothing."""

from __future__ import annotations

import fnmatch
import math
from dataclasses import replace

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.protocol import FaultKind
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.judge.compare import allowance, magnitudes, precision, verdict
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.compare.verdict import Comparison, Verdict
from torchrepro.worker.judge.noise.rounding import KernelPrecision
from torchrepro.worker.judge.references.reference import Reference, RightValues

_ANYTHING = Allowance(lambda size, _: torch.full_like(size, 1e300))
_HALVES = {"float16", "bfloat16"}
_MOST_FROM_TIES = 0.25
_STRAY = 3.0
_AS_FAR_AS_ZEROS = 0.7
_NEGLIGIBLE = 1e-5
_RANDOM = "random, so only shape, NaN and Inf were checked"


class Standards:
    def __init__(
        self,
        options: Options,
        arithmetic: KernelPrecision,
        right: Reference,
        given: set[torch.dtype],
        observed: str,
    ) -> None:
        self._options = options
        self._arithmetic = arithmetic
        self._right = right
        self._given = {precision.of_dtype(each) for each in given if precision.is_float(each)}
        self._observed = self._options.precision or observed
        values = {name: each.values for name, each in right.outputs.items()}
        self._scales = self._float_scales = verdict.scales(values)
        floats = {name: each for name, each in values.items() if each.is_floating_point()}
        if len(floats) < len(values):
            self._float_scales = verdict.scales(floats)
        formats = [self.path(each) for each in right.outputs.values()]
        self.coarsest = precision.coarsest(formats)

    def is_strict(self, name: str) -> bool:
        """Whether the case asks for less error than is usual, which no measurement may excuse."""
        limit = self._declared(name)
        return limit is not None and limit < FORMATS[self.path(self._right.outputs[name])].limit

    def first_look(
        self, name: str, got: Output, right: Reference, *, is_small: bool, more: float = 0.0
    ) -> Finding:
        """By a standard that needs no measurement. `more` is added to its limit."""
        want = right.outputs[name]
        if problem := self._wrong_dtype(got, want):
            comparison = Comparison(got.values, want.values, None)
            return Finding(name, comparison, Verdict(FaultKind.DTYPE), 0.0, detail=problem)
        if want.lineage.is_random:
            return replace(self.only_nan(name, got, want), unchecked=_RANDOM)
        if (limit := self._declared(name)) is not None:
            return self._held_to(name, got, want, allowance.declared(limit, self._scales[name]))
        if not right.is_shadowed or self._options.precision:
            return self._by_fixed_limit(name, got, want)
        row = FORMATS[self.path(want)]
        limit = (row.small_limit if is_small else row.large_limit) + more
        allowed = self._for_cancelled(want, limit) or allowance.at_first_sight(
            want.values, want.before, limit, self._stored(got)
        )
        return self._held_to(name, got, want, allowed)

    def only_nan(self, name: str, got: Output, want: RightValues) -> Finding:
        comparison = Comparison(got.values, want.values, _ANYTHING, self._scales[name])
        found = verdict.judge(comparison)
        fault = None if found.fault is FaultKind.OFF else found.fault
        return Finding(name, comparison, Verdict(fault), FORMATS[self._observed].limit)

    def by_measure(self, name: str, got: Output, measured: Reference) -> Finding:
        want = measured.outputs[name]
        if want.lineage.is_random:
            return replace(self.only_nan(name, got, want), unchecked=_RANDOM)
        if (limit := self._declared(name)) is not None:
            found = self._held_to(name, got, want, allowance.declared(limit, self._scales[name]))
            if not found.verdict.fault or not want.lanes:
                return found
        if not got.values.is_floating_point():
            return self._held_to(name, got, want, _ANYTHING)
        if not want.lanes and want.lineage.formats:  # The step was too large to be measured.
            return self._by_fixed_limit(name, got, want)
        spread = allowance.measured(want.values, want.lanes, self._stored(got), self.path(want))
        return self._held_to(name, got, want, spread)

    def by_stretching(self, found: Finding, got: Output, far: Reference) -> Finding:
        want, usual = far.outputs[found.name], found.comparison.allowance
        if usual is None or want.values.shape != got.values.shape:
            return found
        wider = allowance.stretched(usual, want.values, want.lanes)
        again = verdict.judge(replace(found.comparison, allowance=wider))
        return found if again.fault else replace(found, verdict=again)

    def last_word(
        self, found: Finding, got: Output, measured: Reference, *, is_formula: bool
    ) -> Finding:
        """For an output that is off, or unchecked, by its measured allowance."""
        name, want = found.name, measured.outputs[found.name]
        if want.lineage.is_random or found.verdict.fault in (FaultKind.SHAPE, FaultKind.DTYPE):
            return found
        # Lanes know nothing of a kernel that the reference replaces, or of sums made in Python.
        is_blind = (
            is_formula or bool(measured.formats_read_by_python) or bool(self._options.precision)
        )
        if is_blind or found.unchecked:
            coarser = measured.formats_read_by_python | ({self._observed} if is_formula else set())
            plain = self._by_fixed_limit(name, got, want, coarser if is_blind else None)
            if not plain.verdict.fault and (found.verdict.fault or not plain.unchecked):
                return plain
            if is_formula and found.unchecked and not want.lineage.doubts:
                return plain  # It is the formula that is badly conditioned.
        if found.verdict.fault and self._may_be_ties(found, want.lineage.ties):
            return _put_down_to_ties(found)
        return found

    def by_free_choices(self, found: Finding, got: Output, free: Reference) -> Finding:
        """Lanes that each choose for themselves show how far near ties can move an output."""
        own = self.by_measure(found.name, got, free).verdict
        # Among millions of elements, one leaves by chance an allowance that a few lanes gave it.
        is_stray = own.fault is FaultKind.OFF and own.used_as_a_whole <= 1 and own.used <= _STRAY
        return _put_down_to_ties(found) if is_stray or not own.fault else found

    def _may_be_ties(self, found: Finding, share: float) -> bool:
        got, right = found.comparison.got, found.comparison.right
        if found.verdict.fault is FaultKind.DIFFERS:
            return bool((got != right.to(got)).double().mean() <= 2 * share)
        return found.verdict.fault is FaultKind.OFF and (
            share >= 1 or 0 < found.verdict.overall <= min(2 * math.sqrt(share), _MOST_FROM_TIES)
        )

    def _by_fixed_limit(
        self,
        name: str,
        got: Output,
        want: RightValues,
        also: frozenset[str] | None = None,
    ) -> Finding:
        formats = {self.path(want), *self._arithmetic.resolved(also or frozenset())}
        if want.dtype is not None and want.lineage.inputs and also:
            formats = {
                e for e in formats if not precision.is_coarser(e, self._coarsest_input(want))
            }
            formats.add(self.path(want))
        limit = FORMATS[precision.coarsest(formats | {self._stored(got)})].limit
        if allowed := self._for_cancelled(want, limit):
            return self._held_to(name, got, want, allowed)
        if (also is not None or want.dtype is None) and self._is_truly_zero(name, want):
            # It has no size of its own, and nothing shows how large the terms were that cancel.
            scale = self._float_scales.get(name, 1.0)
            return self._held_to(name, got, want, allowance.declared(limit, scale))
        fixed = allowance.fixed(want.values, want.before, limit, self._stored(got))
        return self._held_to(name, got, want, fixed)

    def _for_cancelled(self, want: RightValues, limit: float) -> Allowance | None:
        """A sum whose terms cancel exactly is judged at the size that it would have had."""
        size = want.lineage.cancelled
        if size and magnitudes.rms(want.values) < magnitudes.TRUE_ZERO * size:
            return allowance.declared(limit, size, overall=False)
        return None

    def _is_truly_zero(self, name: str, want: RightValues) -> bool:
        size = magnitudes.rms(want.values)
        if want.lanes:
            return size <= _NEGLIGIBLE * magnitudes.rms(want.lanes[0] - want.values)
        has_neighbours = len(self._float_scales) > 1
        return not size or (has_neighbours and size < self._float_scales.get(name, 0.0))

    def _coarsest_input(self, want: RightValues) -> str:
        """The coarsest format in which a sound kernel could work on an output's inputs."""
        if self._right.uses_autocast:
            return "bfloat16"
        coarsest = precision.coarsest(want.lineage.inputs)
        return "tf32" if coarsest == "float32" else coarsest

    def _held_to(self, name: str, got: Output, want: RightValues, allowed: Allowance) -> Finding:
        declared = self._declared(name)
        is_exact = not got.values.is_floating_point() and declared is None
        comparison = Comparison(
            got.values, want.values, None if is_exact else allowed, self._scales[name]
        )
        found = verdict.judge(comparison)
        why = None if found.fault else self._why_unchecked(comparison, found, want)
        usual = declared or FORMATS[self._observed].limit
        return Finding(name, comparison, found, usual, want.before, unchecked=why)

    def _why_unchecked(
        self, comparison: Comparison, found: Verdict, want: RightValues
    ) -> str | None:
        if want.lineage.doubts:
            return "; ".join(sorted(want.lineage.doubts))
        right = want.values
        if comparison.allowance is None or not right.numel():
            return None
        if not callable(self._options.reference) and magnitudes.has_nan(right):
            return "NaN in float64 too; give formulas as reference="
        if magnitudes.has_nan(comparison.got) and not magnitudes.has_nan(right):
            return "rounding alone can turn it into NaN"
        if want.before is not None:
            change, rounding = magnitudes.rms(right - want.before), FORMATS["float32"].roundoff
            is_update = change > _NEGLIGIBLE * rounding * magnitudes.rms(right)
            if is_update and verdict.admits(replace(comparison, got=want.before)):
                return "its update is within rounding, so a skipped one would pass"
        # An allowance that admits an output's negation admits zeros too.
        zeros = comparison.got.new_zeros(()).expand_as(comparison.got)
        is_as_far_as_zeros = found.overall > _AS_FAR_AS_ZEROS
        if is_as_far_as_zeros or verdict.admits(replace(comparison, got=zeros)):
            is_zero = magnitudes.rms(right) <= _NEGLIGIBLE * found.limit * comparison.scale
            return None if is_zero else "so sensitive to rounding that zeros would pass"
        return None

    def _declared(self, name: str) -> float | None:
        for pattern, tolerance in self._options.tolerance.items():
            if pattern == name or fnmatch.fnmatchcase(name, pattern):
                return tolerance.limit
        return None

    def _stored(self, got: Output) -> str:
        return precision.of_dtype(got.dtype) if precision.is_float(got.dtype) else "float64"

    def path(self, want: RightValues) -> str:
        """The coarsest precision that the reference's own path to an output asks for."""
        if self._options.precision or want.dtype is None:
            return self._observed
        own = {precision.of_dtype(want.dtype)} if precision.is_float(want.dtype) else set()
        return precision.coarsest(self._arithmetic.resolved(want.lineage.formats) | own, "float64")

    def _wrong_dtype(self, got: Output, want: RightValues) -> str | None:
        expected = want.dtype or want.values.dtype
        if got.dtype == expected or (
            want.dtype is None and expected.is_floating_point == precision.is_float(got.dtype)
        ):
            return None
        if precision.is_float(got.dtype) and precision.is_float(expected):
            own = precision.of_dtype(got.dtype)
            # Under autocast, a fused kernel and its plain form may end in different types.
            if self._right.uses_autocast and own != "float64" and self.path(want) in _HALVES:
                return None
            # A formula may be written in a wider type than the inputs have.
            is_wider = precision.is_coarser(own, precision.of_dtype(expected))
            asked = (want.lineage.inputs & self._given) or self._given
            if self._arithmetic.has_formulas and is_wider and own in asked:
                return None
        return f"{precision.dtype_name(got.dtype)}, expected {precision.dtype_name(expected)}"


def _put_down_to_ties(found: Finding) -> Finding:
    why = "near ties may have fallen otherwise, and could not be replayed"
    return replace(found, verdict=replace(found.verdict, fault=None), unchecked=why)
