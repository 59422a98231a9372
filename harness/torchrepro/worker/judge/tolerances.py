"""Which allowance an output is held to, and when meeting it proves nothing."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Collection
from dataclasses import replace

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.judge.compare import allowance, magnitudes, precision, verdict
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.compare.verdict import Comparison, Verdict
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.subject import NoiseModel, Outputs, Subject

SMALL_WORK = 3_000_000
"""In the units of `PerturbedRuns.work`. Measuring this much takes a core about a second."""

_ANYTHING = Allowance(lambda size, _: torch.full_like(size, 1e300))
_AS_FAR_AS_ZEROS = 0.7
"""An overall error near 1, which zeros have."""
_NEGLIGIBLE = 1e-5
"""Between float64's rounding and float32's, whose ratio is 2e-9."""


class TolerancePolicy:
    """Each method holds one output against its right values, by another standard."""

    def __init__(self, subject: Subject, got: Outputs, right: Reference) -> None:
        self._subject, self._options, self._right = subject, subject.options, right
        stored = (precision.of_dtype(e.dtype) for e in got.values() if precision.is_float(e.dtype))
        self._observed = self._options.precision or precision.coarsest([*stored, *subject.observed])

    @functools.cached_property
    def _scales(self) -> dict[str, float]:
        return verdict.scales({name: each.values for name, each in self._right.outputs.items()})

    @property
    def coarsest(self) -> str:
        return precision.coarsest(map(self.path, self._right.outputs.values()))

    def path(self, want: RightValues) -> str:
        """The coarsest precision that the reference's own path to an output asks for."""
        if self._options.precision or want.dtype is None:
            return self._observed
        own = {precision.of_dtype(want.dtype)} if precision.is_float(want.dtype) else set()
        formats = self._subject.kernels.resolved(want.lineage.formats)
        return precision.coarsest(formats | own, "float64")

    def is_strict(self, name: str) -> bool:
        """Whether the case asks for less error than is usual, which no measurement may excuse."""
        limit = self._declared(name)
        return limit is not None and limit < FORMATS[self.path(self._right.outputs[name])].limit

    def quick(self, name: str, got: Output, want: RightValues) -> OutputVerdict:
        """By a limit that needs no measurement."""
        if want.lineage.is_random:
            return replace(self.only_nan(name, got, want), unchecked=Unchecked(Reason.RANDOM))
        if (limit := self._declared(name)) is not None:
            return self._held_to(name, got, want, allowance.declared(limit, self._scales[name]))
        if not self._right.is_shadowed or self._options.precision:
            return self.fixed(name, got, want)
        stored = _stored(got)
        limit = self._quick_limit(precision.coarsest([self.path(want), stored]))
        allowed = _for_cancelled(want, limit) or allowance.for_quick_pass(
            want.values, want.before, limit, stored, cancels=self._subject.extra.cancels
        )
        return self._held_to(name, got, want, allowed)

    def _quick_limit(self, path: str) -> float:
        row, extra, single = FORMATS[path], self._subject.extra, FORMATS["float32"].roundoff
        limit = row.small_limit + extra.wide * min(row.roundoff, single)
        if row.roundoff > single:  # TF32 rounds the factors, and not the result.
            limit += (extra.narrow + (path == "tf32")) * row.roundoff
        is_large = self._right.work > SMALL_WORK or (extra.is_slow_to_measure and row.bits > 16)
        return max(limit, row.large_limit) if is_large else limit

    def only_nan(self, name: str, got: Output, want: RightValues) -> OutputVerdict:
        comparison = Comparison(got.values, want.values, _ANYTHING, self._scales[name])
        found = verdict.judge(comparison)
        fault = None if found.fault is FaultKind.OFF else found.fault
        return OutputVerdict(name, comparison, Verdict(fault), FORMATS[self._observed].limit)

    def measured(self, name: str, got: Output, want: RightValues) -> OutputVerdict:
        """By the spread of `want`'s perturbed runs."""
        if want.lineage.is_random:
            return self.quick(name, got, want)
        if self._declared(name) is not None:
            found = self.quick(name, got, want)
            if not found.verdict.fault or not want.lanes:
                return found
        if not got.values.is_floating_point():
            return self._held_to(name, got, want, _ANYTHING)
        if want.lacks_its_noise:
            return self.quick(name, got, want)
        spread = allowance.measured(want.values, want.lanes, _stored(got), self.path(want))
        return self._held_to(name, got, want, spread)

    def fixed(
        self, name: str, got: Output, want: RightValues, unseen: Collection[str] = ()
    ) -> OutputVerdict:
        """By the limit for where nothing can be measured.

        `unseen` are formats in which the subject may have rounded, though its reference did not.
        """
        formats = self._subject.kernels.resolved(frozenset(unseen))
        if want.dtype is not None and want.lineage.inputs:
            most = self._coarsest_input(want)
            formats = {each for each in formats if not precision.is_coarser(each, most)}
        limit = FORMATS[precision.coarsest({*formats, self.path(want), _stored(got)})].limit
        allowed = _for_cancelled(want, limit)
        if not allowed and unseen and self._is_truly_zero(name, want):
            # It has no size of its own, and nothing shows how large the terms were that cancel.
            allowed = allowance.declared(limit, self._scale_among_floats(name))
        allowed = allowed or allowance.fixed(want.values, want.before, limit, _stored(got))
        return self._held_to(name, got, want, allowed)

    def unseen_formats(self, right: Reference) -> set[str]:
        """Perturbed runs know nothing of a kernel that a formula replaces, or of Python's sums."""
        is_own = self._subject.noise_model is NoiseModel.OWN and right.is_shadowed
        return {*right.formats_read_by_python, *([] if is_own else [self._observed])}

    def _scale_among_floats(self, name: str) -> float:
        values = ((key, each.values) for key, each in self._right.outputs.items())
        return verdict.scales({k: v for k, v in values if v.is_floating_point()}).get(name, 1.0)

    def _is_truly_zero(self, name: str, want: RightValues) -> bool:
        size = magnitudes.rms(want.values)
        if want.lanes:
            return size <= _NEGLIGIBLE * magnitudes.rms(want.lanes[0] - want.values)
        floats = sum(each.values.is_floating_point() for each in self._right.outputs.values())
        return not size or (floats > 1 and size < self._scales[name])

    def _coarsest_input(self, want: RightValues) -> str:
        """The coarsest format in which a sound kernel could work on an output's inputs."""
        if self._right.uses_autocast:
            return "bfloat16"
        coarsest = precision.coarsest(want.lineage.inputs)
        return "tf32" if coarsest == "float32" else coarsest

    def _held_to(
        self, name: str, got: Output, want: RightValues, allowed: Allowance
    ) -> OutputVerdict:
        declared = self._declared(name)
        is_exact = not got.values.is_floating_point() and declared is None
        comparison = Comparison(
            got.values, want.values, None if is_exact else allowed, self._scales[name]
        )
        found = verdict.judge(comparison)
        why = None if found.fault else self._why_unchecked(comparison, found, want)
        usual = declared or FORMATS[self._observed].limit
        return OutputVerdict(name, comparison, found, usual, want.before, unchecked=why)

    def _why_unchecked(
        self, comparison: Comparison, found: Verdict, want: RightValues
    ) -> Unchecked | None:
        if want.lineage.doubts:
            return Unchecked(Reason.DOUBTED_REFERENCE, "; ".join(sorted(want.lineage.doubts)))
        right = want.values
        if comparison.allowance is None or not right.numel():
            return None
        if not self._subject.explains_nan and magnitudes.has_nan(right):
            return Unchecked(Reason.NAN_IN_REFERENCE)
        if magnitudes.has_nan(comparison.got) and not magnitudes.has_nan(right):
            return Unchecked(Reason.ROUNDS_TO_NAN)
        if want.before is not None:
            change, rounding = magnitudes.rms(right - want.before), FORMATS["float32"].roundoff
            is_update = change > _NEGLIGIBLE * rounding * magnitudes.rms(right)
            if is_update and verdict.admits(replace(comparison, got=want.before)):
                return Unchecked(Reason.SKIPPED_UPDATE_PASSES)
        # An allowance that admits an output's negation admits zeros too.
        zeros = comparison.got.new_zeros(()).expand_as(comparison.got)
        if found.overall > _AS_FAR_AS_ZEROS or verdict.admits(replace(comparison, got=zeros)):
            is_zero = magnitudes.rms(right) <= _NEGLIGIBLE * found.limit * comparison.scale
            # Where a sum's terms cancel, it is enough to be right at the scale of those terms.
            of_terms = FORMATS[self.path(want)].limit * want.lineage.cancelled
            is_zero |= found.limit * comparison.scale <= of_terms
            return None if is_zero else Unchecked(Reason.ZEROS_PASS)
        return None

    def _declared(self, name: str) -> float | None:
        for pattern, tolerance in self._options.tolerance.items():
            if pattern == name or fnmatch.fnmatchcase(name, pattern):
                return tolerance.limit
        return None


def _for_cancelled(want: RightValues, limit: float) -> Allowance | None:
    """A sum whose terms cancel exactly is judged at the size that it would have had."""
    size = want.lineage.cancelled
    if size and magnitudes.rms(want.values) < magnitudes.TRUE_ZERO * size:
        return allowance.declared(limit, size, overall=False)
    return None


def _stored(got: Output) -> str:
    return precision.of_dtype(got.dtype) if precision.is_float(got.dtype) else "float64"
