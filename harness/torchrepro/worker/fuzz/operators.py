"""Which operators are fuzzed, and each one's share of the time."""

from __future__ import annotations

from torchrepro.protocol import Operators, OperatorsTask
from torchrepro.worker.fuzz import samples
from torchrepro.worker.fuzz.generators import GENERATORS, chains


def listing(task: OperatorsTask) -> Operators:
    known = dict.fromkeys(samples.names(task.folder), 1.0)
    if not task.samples_only:
        known.update({name: float(each.weight) for name, each in GENERATORS.items()})
    fitting = {each: [name for name in known if samples.fits(each, name)] for each in task.wanted}
    chosen = sorted({name for names in fitting.values() for name in names} if fitting else known)
    weights = {name: known[name] for name in chosen}
    compiled = dict(weights)
    if chains.NAME in compiled:  # A compiler's faults lie between operators more than in them.
        compiled[chains.NAME] = 2 * sum(weights.values())
    unknown = tuple(wanted for wanted, names in fitting.items() if not names)
    return Operators(weights, compiled, tuple(sorted(known)), unknown)
