"""The order in which parallel workers should take cells, and how long a run has left."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from torchrepro.model.cells import cases
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo
from torchrepro.shared.messages.stacks import Mode

LONG_CELL_S = 1.5
"""The bundled cells that take longer are listed with their times."""
# The usual times of a bundled cell, and of one that is declared heavy.
_EAGER_S, _COMPILED_S, _HEAVY_S = 0.3, 1.5, 10.0
# By this share of a run, the compile modes' servers have started.
_COMPILERS_READY = 0.1
_AUTOTUNED = ("conv", "models")


class Scheduled(Protocol):
    mode: Mode | None
    seconds: float
    sort_key: float


C = TypeVar("C", bound=Scheduled)


def seconds(
    cell: CellId, variant: VariantInfo, mode: Mode, durations: Mapping[str, float], workers: int
) -> float:
    """About how much of the workers' time a cell takes. `durations` has a published run's."""
    usual = _COMPILED_S if mode.compiled or variant.control else _EAGER_S
    own = _HEAVY_S if cases.is_heavy(variant, mode.device) else durations.get(cell.label, usual)
    return own * workers if variant.control else own  # It has its device alone.


def sort_key(case: CaseInfo, variant: VariantInfo, mode: Mode, seconds: float) -> float:
    """It is equal in every worker.

    Neighbouring files wait for the same thing, be it cores or the card's memory, and a variant's
    modes for its one reference, so they are spread over the run. The longer a cell is, the sooner
    it must start. Those that autotune come first and together, since they share the card with each
    other but with no sample. Those with a control come last, where they hold nothing up.
    """
    if not seconds:
        return 1.0  # It will be skipped.
    spread = zlib.crc32(CellId(case.name, variant.name, mode.name).label.encode()) / 2**32
    if variant.control:
        return 1 + 1 / (1 + seconds)
    if mode.benchmark and case.family in _AUTOTUNED:
        return -seconds
    earliest = _COMPILERS_READY if mode.compiled else 0
    latest = (1 + _EAGER_S / 5) / (1 + max(seconds, _EAGER_S) / 5)
    return earliest + spread * max(latest - earliest, 0)


def dealt(cells: Sequence[C], workers: int) -> list[C]:
    """The sorted cells, with the first two of each worker chosen. xdist deals those at once.

    A long first cell gets a short second one, which can wait. Each compile mode's server is
    started at once by one cell, or every worker that came to that mode would wait for it.
    """
    if len(cells) < 8 * workers:
        return list(cells)
    starters = {each.mode: each for each in reversed(cells) if each.mode and each.mode.compiled}
    firsts = list(dict.fromkeys([*starters.values(), *cells]))[:workers]
    short = [each for each in reversed(cells) if each.seconds <= _EAGER_S and each.sort_key < 1]
    pairs = itertools.zip_longest(firsts, [each for each in short if each not in firsts][:workers])
    return list(dict.fromkeys([*filter(None, itertools.chain(*pairs)), *cells]))


def seconds_left(elapsed: float, done: float, kept: float) -> float | None:
    """`done` is the share of the expected work that has run, and `kept` that which need not."""
    return elapsed * max(1 - done - kept, 0) / done if done else None
