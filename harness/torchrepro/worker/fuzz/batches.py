"""Checks that need no reference: a batch against its halves, and with no rows or very many."""

from __future__ import annotations

import random
from dataclasses import replace

import torch

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators import formats
from torchrepro.worker.fuzz import metamorphic, trials
from torchrepro.worker.fuzz.round_stats import RoundStats, elements
from torchrepro.worker.fuzz.sampler import GRIDS
from torchrepro.worker.fuzz.trials import UnjudgedRun

_EFFORT_OF_A_HUGE_CALL = 5000
_PROBE_SIZES = (37, 38, 39)
"""Three in a row, since a window or a stride can make halves agree at some sizes by chance."""
_MOST_PROBED = 200_000
_SHARE_WITH_NO_ROWS = 0.25
"""Such calls differ little, and an operator that crashes on one does so each time."""
_MOST_IN_A_ROW = 24
"""For a batch that is stretched past a grid."""


def check(stats: RoundStats, call: Call, whole: UnjudgedRun) -> None:
    """Float64 can share a fault of one size, which the batch's halves then do not have."""
    batch = _guess_batch(call, whole, stats.rng("batch"))
    if batch is None or not _agrees_in_pieces(stats, call, batch, whole):
        return
    if call_changes.can_resize(call, batch.axes):
        if stats.rng("no rows").random() < _SHARE_WITH_NO_ROWS:
            _with_no_rows(stats, call, batch, whole)
        _past_a_grid(stats, call, batch, whole)
    is_one_row = call_changes.size_of(call, batch.axes) == 1
    if stats.task.huge and not is_one_row and _is_separable(stats, call, batch):
        _past_2g(stats, call, batch, whole)


def _agrees_in_pieces(
    stats: RoundStats, call: Call, batch: metamorphic.Batch, whole: UnjudgedRun
) -> bool:
    is_one_row = call_changes.size_of(call, batch.axes) == 1
    source = (metamorphic.with_a_twin if is_one_row else metamorphic.in_halves)(call, batch)
    parts = stats.run(metamorphic.as_a_program(call, source))
    if parts.error:
        return False
    if trials.are_close(whole.results, parts.results):
        stats.count(call, Judgement(Outcome.PASS))
        return True
    if _shapes(whole) == _shapes(parts) and _is_separable(stats, call, batch):
        held = replace(call, reference=source)
        stats.count(held, stats.judge(held, whole))
    return False


def _with_no_rows(
    stats: RoundStats, call: Call, batch: metamorphic.Batch, whole: UnjudgedRun
) -> None:
    """Only a gradient that sums over the rows has values then, which must be zeros."""
    empty = call_changes.resized(call, batch.axes, 0)
    own = stats.run(empty)
    if own.error:
        stats.count(empty, trials.of_error(empty, stats.seed, own.error))
    elif own.outputs.keys() != whole.outputs.keys() or any(
        each.numel() and each.any() for each in own.results.values()
    ):
        stats.count(empty, stats.judge(empty, own))


def _past_a_grid(
    stats: RoundStats, call: Call, batch: metamorphic.Batch, whole: UnjudgedRun
) -> None:
    """Each half of such a batch fits in a CUDA grid, and the whole does not."""
    if call.device != "cuda" or not _has_short_rows(call, batch, whole):
        return
    probe = call_changes.resized(call, batch.axes, _PROBE_SIZES[-1] * 2)
    if not _has_short_rows(probe, batch, stats.run(probe)):  # A result can grow as a square.
        return
    long = call_changes.resized(call, batch.axes, GRIDS[-1])
    own = stats.run(long)
    if own.error:
        stats.count(long, trials.of_error(long, stats.seed, own.error))
    else:
        _agrees_in_pieces(stats, long, batch, own)


def _is_separable(stats: RoundStats, call: Call, batch: metamorphic.Batch) -> bool:
    source = metamorphic.in_halves(call, batch)
    call = replace(call, order=0, gradients={}, flags=replace(call.flags, autocast=None))
    if call_changes.main_dtype(call) in formats.FORMATS:
        call = call_changes.retyped(call, "float64")
    for size in _PROBE_SIZES:
        probe = call_changes.resized(call, batch.axes, size)
        if elements(probe, UnjudgedRun()) > _MOST_PROBED:
            return False
        whole, parts = stats.run(probe), stats.run(metamorphic.as_a_program(probe, source))
        if whole.error or parts.error or not trials.are_close(whole.results, parts.results):
            return False
        if all(map(_is_uniform, whole.outputs.values())):  # Then halves agree by chance.
            return False
    return True


def _past_2g(stats: RoundStats, call: Call, batch: metamorphic.Batch, small: UnjudgedRun) -> None:
    """In 16 bits, or in 32 with no gradient, so that it fits in 20 GiB."""
    width = max(each.element_size() for each in small.outputs.values())
    dtype = call_changes.main_dtype(call)
    if max(width, formats.itemsize(dtype)) > 4:
        return
    sizes = [call.tensors[name].count for name in batch.axes]
    sizes += [each.numel() for each in small.outputs.values()]
    if not min(sizes) or sum(sizes) > 2.5 * max(sizes):
        return
    huge = metamorphic.past_2g(call, batch, max(sizes))
    huge = huge if dtype in formats.HALVES else replace(huge, order=0)
    stats.spend(_EFFORT_OF_A_HUGE_CALL)
    stats.count(huge, stats.run_and_judge(huge))


def _has_short_rows(call: Call, batch: metamorphic.Batch, ran: UnjudgedRun) -> bool:
    return elements(call, ran) <= _MOST_IN_A_ROW * call_changes.size_of(call, batch.axes)


def _is_uniform(x: torch.Tensor) -> bool:
    return bool((x == x.flatten()[:1]).all())


def _shapes(ran: UnjudgedRun) -> list[torch.Size]:
    return [each.shape for each in ran.results.values()]


def _guess_batch(call: Call, ran: UnjudgedRun, rng: random.Random) -> metamorphic.Batch | None:
    outputs = list(ran.outputs.values())
    shape = next(iter(call.tensors.values())).shape if call.tensors else ()
    if not shape or not outputs or ran.results.keys() & call.tensors.keys():
        return None
    axis = rng.choice([0, rng.randrange(-len(shape), 0)])
    axes = call_changes.at(replace(call, gradients={}), axis, shape[axis])
    fits = all(
        each.dim() and each.dim() >= -axis and each.size(axis) == shape[axis] for each in outputs
    )
    if not shape[axis] or not fits or not metamorphic.can_split(call, axes):
        return None
    return metamorphic.Batch(axes, axis, "output" not in ran.outputs)
