"""Which suspects are worth a look of their own, and which findings are one fault."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torchrepro.features.fuzz.plans import Finding
from torchrepro.model.advisories.recognising import Sighted
from torchrepro.model.known import triggers
from torchrepro.services import known_calls
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.fuzzing import LAYOUT_CAUSE
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

Lead = tuple[str, str | None]
"""A cause, and the bundled case that it resembles. One cause can cover several known faults."""


def advisory(
    first: Call, judgement: Judgement, stack: Stack, smallest: Call | None = None
) -> str | None:
    call = smallest or first
    operators = triggers.names_in(call.source or call.name)
    known = known_calls.match(Sighted(first, judgement, smallest, operators), stack)
    return known.case if known else None


def absorbed(earlier: Sequence[Finding], lead: Lead) -> list[Finding] | None:
    """`earlier` with all that a lead adds to them, or None if it is a finding of its own."""
    cause, known = lead
    if any(each.advisory == known if known else each.cause == cause for each in earlier):
        return list(earlier)
    for place, each in enumerate(earlier):
        is_telling = LAYOUT_CAUSE in cause or each.outcome is Outcome.ERROR
        if each.cause == cause and is_telling and not each.advisory:
            return [*earlier[:place], replace(each, advisory=known), *earlier[place + 1 :]]
    return None
