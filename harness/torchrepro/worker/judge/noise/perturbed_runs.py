"""Computing one operator in every lane, and storing its results and their lineage."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS, HALVES
from torchrepro.shared.operators.traits import Family, Kind, Noise
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.compare.magnitudes import TRUE_ZERO
from torchrepro.worker.judge.noise import choices, rounding
from torchrepro.worker.judge.noise.choices import ChoiceReplayer
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision, KernelRun
from torchrepro.worker.judge.noise.rounding import Rounding
from torchrepro.worker.judge.noise.shadows import Lineage, Shadows
from torchrepro.worker.judge.oracles import replaced_kernels, widening
from torchrepro.worker.judge.oracles.cross_checks import CrossChecks
from torchrepro.worker.tensors.trees import tensors_in, with_tensors

# Work is counted in elements read or written. In one lane, a core does about 50 million a second.
_WORK_OF_A_CALL = 4000
_MULTIPLICATIONS_PER_ELEMENT = 200
_FEWEST_TERMS = 4
"""An operator that reduces less may be a function whose result is small in its own right."""
_NEARLY_CANCELLED = 1 / 16
"""Of a sum's usual size. A few roundings of bfloat16 reach so far."""


class PerturbedRuns:
    def __init__(
        self,
        shadows: Shadows,
        kernels: KernelPrecision,
        cross_checks: CrossChecks,
        count: int = 1,
        strength: float = 1.0,
        replayer: ChoiceReplayer | None = None,
    ) -> None:
        self.shadows = shadows
        self.work = 0
        self.has_choices = self.depends_on_device = self.uses_autocast = False
        self.formats_read_by_python: set[str] = set()
        """The formats of inexact values whose errors the lanes could not follow further."""
        self._kernels = kernels
        self.cross_checks = cross_checks
        self.count = count
        self._rounding = Rounding(kernels, strength)
        self._replayer = replayer

    def compute(self, call: OpCall, lineage: Lineage) -> Any:
        shadows, written = self.shadows, call.written
        rounds = self._rounds(call)
        held = max(map(shadows.lane_count, call.tensors), default=0)
        count = self.count if rounds or widening.has_narrow_threshold(call) else max(held, 1)
        # What a case builds for `make` must be the very values that the cell built.
        real = None
        if not shadows.in_step and not lineage.inputs and (rounds or held):
            with contextlib.suppress(RuntimeError):
                copy = call.mapped(torch.clone) if written else call
                real = _results(copy, copy.run())
        lanes = self._wide_calls(call, count)
        before = [each.clone() if rounds and count > 1 else None for each in lanes[0].written]
        returned, lineage = self._run_lanes(call, lanes, lineage)
        results = [_results(lane, each) for lane, each in zip(lanes, returned)]
        self.work += work_of(call, results[0])
        fresh = results[0][len(written) :]
        dtypes = [*(each.dtype for each in written), *widening.result_dtypes(call, fresh)]
        visible = []
        for place, dtype in enumerate(dtypes):
            is_fresh = place >= len(written)
            values = _lanes_of([each[place] for each in results], lanes[0], is_fresh=is_fresh)
            own = lineage
            if precision.is_float(dtype):
                own = self._round(
                    call, lanes[0], values, dtype, lineage, before[place:], results[0]
                )
            if is_fresh:
                target = torch.empty_strided(
                    values[0].shape, values[0].stride(), dtype=dtype, device=call.device
                )
                is_exact = not precision.is_float(dtype) or not (rounds or held or count > 1)
                shadows.attach(target, [] if is_exact else values, own)
            else:
                target = written[place]
                self._write_back(target, values, own)
            target.copy_(real[place] if real and real[place].dtype == dtype else values[0])
            visible.append(target)
        places = {id(each): place for place, each in enumerate(results[0])}
        return with_tensors(returned[0], (visible[places[id(e)]] for e in tensors_in(returned[0])))

    def _rounds(self, call: OpCall) -> bool:
        """Whether the real operator's results can differ from the exact ones."""
        if call.kind is not Kind.CAST:
            return call.kind is not Kind.MOVE
        target = call.arguments.get("dtype") or call.tensors[0].dtype
        source = call.tensors[-1].dtype
        if not self.shadows.in_step or choices.is_quantising(call):
            return False
        return target != source and not _holds(target, source)

    def _wide_calls(self, call: OpCall, count: int) -> list[OpCall]:
        for each in call.written:
            self.shadows.open_for_writing(each, count if precision.is_float(each.dtype) else 1)
        values = {id(each): self.shadows.read(each) for each in call.tensors}
        for each in call.written:
            wide = values[id(each)]
            if not each.numel():  # An empty `out` is resized, which must not move its shadow.
                values[id(each)] = [wide[0].new_empty(each.shape) for _ in range(count)]
            else:  # Whole numbers have one lane, which only the first call may write to.
                wide += [wide[0].clone() for _ in range(count - len(wide))]
        options = unrounded = widening.wide_options(call, self.shadows.device)
        if widening.has_narrow_threshold(call):
            unrounded = call

        def in_lane(lane: int) -> OpCall:
            def wide(tensor: torch.Tensor) -> torch.Tensor:
                held = values.get(id(tensor), [tensor])
                return held[min(lane, len(held) - 1)]

            return (options if lane % 2 == 0 else unrounded).mapped(wide)

        return [in_lane(lane) for lane in range(count)]

    def _run_lanes(
        self, call: OpCall, lanes: list[OpCall], lineage: Lineage
    ) -> tuple[list[Any], Lineage]:
        """What the operator returns in each lane. For whole numbers, in the first alone."""
        run: Callable[[OpCall], Any] = functools.partial(self._run, call)
        if is_replaced := replaced_kernels.is_replaced(lanes[0]):
            if way := replaced_kernels.alternative_kernel(lanes[0]):
                run = way
            else:
                lineage |= Lineage(doubts=frozenset([replaced_kernels.doubt(call)]))
        if choices.is_choice(call):
            self.has_choices = True
            if self._replayer:
                return self._choose(self._replayer, call, lanes, lineage, run)
        first = run(lanes[0])
        # The cross-checks of a replaced kernel would call that very kernel.
        if not is_replaced and (doubted := self.cross_checks.consult(lanes[0], first)):
            found, (_, way) = doubted
            if found.is_outvoted:
                run, first = way, way(lanes[0])
            else:
                lineage |= Lineage(doubts=frozenset([found.words]))
        results = _results(lanes[0], first)
        floats = [each for each in results if precision.is_float(each.dtype)]
        if any(each.dtype != precision.widest(each.dtype) for each in floats):
            lineage |= Lineage(doubts=frozenset([f"{call.name} has no float64 form"]))
        if self._kernels.overflows and call.traits.is_product and not call.written:
            _lose_overflowing_terms(call, floats, tensors_in(run(lanes[0].mapped(torch.abs))))
        if not floats or len(lanes) == 1:
            return [first], lineage
        dtype = call.written[0].dtype if call.written else widening.result_dtypes(call, floats)[0]
        formats, terms = self._formats(call, dtype, lineage), lanes[0].terms(results)
        returned = [first]
        for lane in lanes[1:]:
            try:
                returned.append(run(self._rounding.on_inputs(lane, *formats, terms)))
            except RuntimeError:  # The noise took an argument out of the operator's domain.
                returned.append(with_tensors(first, [e.clone() for e in tensors_in(first)]))
                self.formats_read_by_python.add(formats[0])
        self._rounding.on_running_sums(
            KernelRun(lanes[0], self._kernels, *formats, terms),
            lambda probe: _results(probe, run(probe)),
            [_results(lane, each) for lane, each in zip(lanes, returned)],
        )
        return returned, lineage

    def _run(self, call: OpCall, lane: OpCall) -> Any:
        result = widening.run(lane, call.device)
        if call.kind is Kind.CAST and not self._rounds(call):
            _round_really(call, lane, result)
        return result

    def _choose(
        self,
        replayer: ChoiceReplayer,
        call: OpCall,
        lanes: list[OpCall],
        lineage: Lineage,
        run: choices.Run,
    ) -> tuple[list[Any], Lineage]:
        path = self._kernels.resolved(lineage.formats)
        limit = FORMATS[precision.coarsest(path)].limit if path else 0.0
        if call.kind in (Kind.GENERAL, Kind.BASIC) and call.floats:
            formats = self._formats(call, call.floats[0].dtype, lineage)
            terms = max(call.floats[0].shape, default=1)
            lanes = [lanes[0], *(self._rounding.on_inputs(e, *formats, terms) for e in lanes[1:])]
        returned, ties = replayer.decide(call, lanes, limit, run)
        return returned, lineage | Lineage(ties=ties)

    def _formats(self, call: OpCall, dtype: torch.dtype, lineage: Lineage) -> tuple[str, str]:
        """The format of a result, and that of the factors which went into it."""
        stored = precision.of_dtype(dtype) if precision.is_float(dtype) else "float64"
        if stored == "float64" and self._kernels.has_formulas and "float64" not in lineage.inputs:
            stored = precision.coarsest(lineage.inputs, "float64")
        if Noise.ATTENTION_WEIGHTS in call.traits.noise:
            halves = (lineage.formats | lineage.inputs) & HALVES
            return stored, precision.coarsest(halves, stored)
        family = rounding.product_family(call)
        if family is None:
            return stored, precision.coarsest(
                [stored, *(precision.of_dtype(e.dtype) for e in call.floats[:1])]
            )
        if stored != "float32":
            return stored, stored
        return stored, precision.coarsest(
            self._kernels.resolved(self._product_formats(call, family))
        )

    def _product_formats(self, call: OpCall, family: str) -> frozenset[str]:
        """The case itself may allow matrix products a coarser format, and convolutions use them."""
        asked = flags.matmul_format(self._kernels.device)
        if call.traits.autocasts_inside and self.uses_autocast:
            key = f"Autocast{self._kernels.device.upper()}"
            # A dispatch mode runs with autocast turned off.
            with isolation.excluded([getattr(torch._C.DispatchKey, key, key)], False):
                asked = flags.autocast(self._kernels.device) or asked
        self.depends_on_device |= asked != "float32"
        return frozenset([family, asked])

    def _round(
        self,
        call: OpCall,
        wide: OpCall,
        values: list[torch.Tensor],
        dtype: torch.dtype,
        lineage: Lineage,
        before: list[torch.Tensor | None],
        results: list[torch.Tensor],
    ) -> Lineage:
        """Add the noise of storing a result as `dtype`, and return the result's lineage."""
        if not self._rounds(call):
            return lineage
        stored, multiplied = self._formats(call, dtype, lineage)
        if self._kernels.overflows:
            narrow = values[0].to(dtype).to(values[0])
            values[0].copy_(torch.where(narrow.isinf(), narrow, values[0]))
        self.depends_on_device |= stored == "float16" and flags.allows_float16_sums()
        if len(values) > 1:
            replaced = before[0] if before and "out" not in call.written_names else None
            terms = wide.terms(results)
            self._rounding.on_result(wide, values, replaced, stored, multiplied, terms)
        if lineage.cancelled and magnitudes.rms(values[0]) >= TRUE_ZERO * lineage.cancelled:
            lineage = replace(lineage, cancelled=0.0)  # Those terms say nothing of this result.
        if cancelled := cancelled_size(wide, values[0], is_measured=len(values) > 1):
            lineage |= Lineage(cancelled=cancelled)
        names = {stored}
        if stored == "float32" and (family := rounding.product_family(call)):
            names |= self._product_formats(call, family)
        return lineage if names <= lineage.formats else lineage | Lineage(frozenset(names))

    def _write_back(self, target: torch.Tensor, values: list[torch.Tensor], own: Lineage) -> None:
        if target.shape != values[0].shape:
            target.resize_(values[0].shape)
            self.shadows.open_for_writing(target, len(values))
            for lane, value in zip(self.shadows.read(target), values):
                lane.copy_(value)
        self.shadows.extend(target, own)


def work_of(call: OpCall, results: list[torch.Tensor]) -> int:
    elements = sum(each.numel() for each in (*call.tensors, *results))
    return (
        _WORK_OF_A_CALL + elements + call.multiplications(results) // _MULTIPLICATIONS_PER_ELEMENT
    )


def cancelled_size(call: OpCall, result: torch.Tensor, *, is_measured: bool = False) -> float:
    """The size that a sum's terms would give it, if they cancel, as in a converged layer.

    Only a measurement has a use for one that does not cancel exactly.
    """
    floats, traits = call.floats, call.traits
    if call.kind not in (Kind.PRODUCT, Kind.GENERAL) or not floats or not result.numel():
        return 0.0
    if result.is_complex() or floats[0].is_complex():
        return 0.0
    count = floats[0].numel() / result.numel()
    # These subtract a row's or a channel's mean from each element of their gradient.
    is_centred = traits.is_backward and traits.family in (Family.NORM, Family.SOFTMAX)
    if is_measured and traits.family is Family.MATRIX:
        usual = math.prod(map(magnitudes.typical, floats[-2:])) * math.sqrt(call.terms([result]))
    elif count >= _FEWEST_TERMS or (is_measured and is_centred):
        usual = magnitudes.typical(floats[0]) * math.sqrt(count)
    else:
        return 0.0
    share = _NEARLY_CANCELLED if is_measured else TRUE_ZERO
    return usual if magnitudes.rms(result) < share * usual else 0.0


def _lose_overflowing_terms(
    call: OpCall, results: list[torch.Tensor], sizes: list[torch.Tensor]
) -> None:
    """`sizes` are the results for the factors' magnitudes. Kernels sum in at least float32."""
    for result, size in zip(results, sizes):
        most = torch.finfo(torch.promote_types(call.floats[0].dtype, torch.float32)).max
        result.masked_fill_(size > most, math.nan)


def _results(call: OpCall, returned: Any) -> list[torch.Tensor]:
    """The tensors that a call wrote to, and then those that it made."""
    written = call.written
    return written + [e for e in tensors_in(returned) if not any(e is w for w in written)]


def _lanes_of(values: list[torch.Tensor], call: OpCall, *, is_fresh: bool) -> list[torch.Tensor]:
    """One result in each lane. New ones get memory of their own, all laid out alike."""
    first = values[0]
    if not precision.is_float(first.dtype):
        values = [first]
    if not is_fresh:
        return values
    wide = precision.widest(first.dtype)
    like = torch.empty_like(first, dtype=wide, device="meta")
    inputs = {each.data_ptr() for each in call.tensors}

    def owned(value: torch.Tensor) -> torch.Tensor:
        value = value if value.shape == first.shape else first.clone()
        is_fit = value.stride() == like.stride() and value.dtype == wide
        if is_fit and not (value.is_conj() or value.is_neg() or value.data_ptr() in inputs):
            return value
        return torch.empty_like(like, device=first.device).copy_(value)

    return [owned(each) for each in values]


def _round_really(cast: OpCall, wide: OpCall, returned: Any) -> None:
    """A cast in the set-up, or to float8, is meant: the cell works on the rounded values."""
    targets = cast.written or [None] * len(tensors_in(returned))  # type: ignore[list-item]
    for target, value in zip(targets, wide.written or tensors_in(returned)):
        dtype = cast.arguments.get("dtype") if target is None else target.dtype
        source = cast.tensors[-1].dtype
        if dtype not in (None, source, value.dtype) and not _holds(dtype, source):
            value.copy_(value.to(dtype))


def _holds(target: Any, source: torch.dtype) -> bool:
    """Whether every value of `source` is one of `target`."""
    if not precision.is_float(source) or not precision.is_float(target):
        return False
    return torch.finfo(target).bits > torch.finfo(source).bits
