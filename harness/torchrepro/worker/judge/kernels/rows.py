"""Rows that are independent stay so when the batch is reordered or split."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch

from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.kernels.kernel_call import UPSTREAM, KernelCall, Run
from torchrepro.worker.judge.subject import Named

Agree = Callable[[Named, Named], bool]


def count(tensors: Named) -> int:
    """The size of the first argument's first long axis. 0, if that could mean anything else."""
    shape = next(iter(tensors.values())).shape if tensors else ()
    size = next((each for each in shape[:-1] if each > 1), 0)
    return 0 if any(each.shape.count(size) > 1 for each in tensors.values()) else size


def _by_rows(tensors: Named, size: int) -> dict[str, torch.Tensor]:
    """Those that have the batch, with it as their first axis."""
    having = {k: v for k, v in tensors.items() if size and v.shape.count(size) == 1}
    return {name: each.movedim(each.shape.index(size), 0) for name, each in having.items()}


def _may_point_at_rows(table: torch.Tensor) -> bool:
    """As the first column of a detector's boxes does, though it is stored as floats."""
    if table.dim() > 2:
        return False
    is_a_row = ((table == table.round()) & (table >= 0) & (table < len(table))).all(0)
    return bool((is_a_row & (table != table[0]).any(0)).any())


class Rows:
    def __init__(self, kernel: KernelCall, base: Run, agree: Agree) -> None:
        self._kernel, self._base, self._agree = kernel, base, agree
        self._count = count(kernel.tensors)
        self._given = _by_rows(kernel.tensors, self._count)
        results = _by_rows(base.results, self._count)
        self._results = {name: each for name, each in results.items() if each.is_floating_point()}
        # Whole numbers may point at rows, and a loss's gradient is divided by their number.
        is_plain = all(each.is_floating_point() for each in kernel.tensors.values())
        is_plain = is_plain and not kernel.has_records
        is_plain = is_plain and not any(map(_may_point_at_rows, self._given.values()))
        self._is_plain = is_plain and not base.has_drawn and not kernel.fresh.keys() - self._given
        self._is_plain &= all(k in self._given for k in kernel.tensors if k.startswith(UPSTREAM))

    def rearranged(self) -> Iterator[tuple[Named, Named]]:
        """Pairs of results that are owed to be equal, if the rows `are_independent`."""
        if not (self._results and self._is_plain):
            return
        yield self._both(lambda each: each.flip(0))
        if not self._kernel.is_launch and self._kernel.may_resize(self._count):
            new, old = self._both(lambda each: each[self._count // 2 :])
            sizes = [sum(map(magnitudes.rms, each.values())) for each in (new, old)]
            ratio = self._count / (self._count - self._count // 2)
            if not any(abs(sizes[0] - sizes[1] * ratio**e) < 0.05 * sizes[0] for e in (1, 0.5)):
                yield new, old  # A kernel may divide by the number of rows.

    def are_independent(self) -> bool:
        """No row's results depend on its place, or on another row of the first argument."""
        if not (self._results and self._is_plain):
            return False
        same = self._run({k: v[:1].expand_as(v) for k, v in self._given.items()})
        if not self._agree(same, {k: v[:1].expand_as(v) for k, v in same.items()}):
            return False
        half, (name, first) = self._count // 2, next(iter(self._given.items()))
        for kept, other in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
            for changed in ({name: first}, self._given):
                values = {key: each.clone() for key, each in changed.items()}
                for each in values.values():
                    each[other] *= 0.5
                new = {key: each[kept] for key, each in self._run(values).items()}
                if not self._agree(new, {key: self._results[key][kept] for key in new}):
                    # It may still read one row of another argument in place of each row's own.
                    return len(changed) > 1 and self._ignores_a_row()
        return True

    def only_the_last_differ(self, got: Named) -> bool:
        """Of a large call's own rows. So it is where an offset has outgrown 32 bits."""
        got = _by_rows(got, self._count)
        own = {name: each for name, each in self._results.items() if name in got}
        first, last = (
            self._agree(*({name: each[name].chunk(2)[half] for name in own} for each in (got, own)))
            for half in (0, 1)
        )
        return first and not last and self._agree(*self._both(lambda each: each.flip(0)))

    def _ignores_a_row(self) -> bool:
        """Whether some argument has a last row that makes no difference, unlike its first."""
        for name, given in self._given.items():
            effects = []
            for row in (0, -1):
                changed = given.clone()
                changed[row] *= 0.5
                effects.append(not self._agree(self._run({name: changed}), self._results))
            if effects == [True, False]:
                return True
        return False

    def _both(self, pick: Callable[[torch.Tensor], torch.Tensor]) -> tuple[Named, Named]:
        new = self._run({name: pick(each) for name, each in self._given.items()})
        return new, {name: pick(self._results[name]) for name in new}

    def _run(self, values: Named) -> Named:
        given, size = self._kernel.tensors, self._count
        values = {k: v.movedim(0, given[k].shape.index(size)) for k, v in values.items()}
        results = self._kernel.run(values).results
        axes = {name: self._base.results[name].shape.index(size) for name in self._results}
        return {name: results[name].movedim(axis, 0) for name, axis in axes.items()}


def ends(tensors: Named) -> list[int]:
    """The first and the last rows of a batch, so many that no other axis has that size.

    None, if whole numbers other than a loss's targets might point at the rows that are left out.
    """
    size, sizes = count(tensors), {size for each in tensors.values() for size in each.shape}
    half = next(each for each in itertools.count(1) if 2 * each not in sizes)
    whole = (name for name, each in tensors.items() if not each.is_floating_point())
    if size <= 2 * half or not all(each.startswith(("target", "label")) for each in whole):
        return []
    return [*range(half), *range(size - half, size)]
