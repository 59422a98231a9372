"""Which operators are fuzzed, and each one's share of the time."""

from __future__ import annotations

import torch

from torchrepro.shared.messages.fuzzing import Operators, OperatorsTask
from torchrepro.shared.operators import names
from torchrepro.worker.fuzz import samples
from torchrepro.worker.fuzz.generators import GENERATORS, chains

_OF_SAMPLES, _OF_ELEMENTWISE = 0.7, 0.15
"""Elementwise operators leave their layouts to one shared loop."""


def listing(task: OperatorsTask) -> Operators:
    known = {name: _weight_of_samples(name) for name in samples.names(task.folder)}
    if not task.samples_only:
        known.update({name: float(each.weight) for name, each in GENERATORS.items()})
    fitting = {each: [name for name in known if samples.fits(each, name)] for each in task.wanted}
    chosen = sorted({name for names in fitting.values() for name in names} if fitting else known)
    weights = {name: 1.0 if task.wanted else known[name] for name in chosen}
    compiled = dict(weights)
    if chains.NAME in compiled:  # A compiler's faults lie between operators more than in them.
        compiled[chains.NAME] = 2 * sum(weights.values())
        if not task.wanted:  # In eager mode they would only repeat their operators' findings.
            del weights[chains.NAME]
    unknown = tuple(wanted for wanted, names in fitting.items() if not names)
    return Operators(weights, compiled, tuple(sorted(known)), unknown)


def _weight_of_samples(name: str) -> float:
    packet = getattr(torch.ops.aten, names.base(names.split(name)[1]), None)
    forms = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    tags = {each.name for form in forms for each in getattr(form, "tags", ())}
    return _OF_ELEMENTWISE if "pointwise" in tags else _OF_SAMPLES
