"""A fuzzing run as progress, as an answer in a terminal, and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from torchrepro.features.fuzz.plans import FuzzPlan, FuzzTally
from torchrepro.model import text
from torchrepro.model.changes.nights import FuzzFinding
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

_MOST_DOUBTS = 5


def extent(calls: int, operators: int) -> str:
    return f"{text.counted(calls, 'call')} of {text.counted(operators, 'operator')}"


def progress(tally: FuzzTally, plan: FuzzPlan) -> str:
    done = extent(tally.calls, len(tally.operators))
    kernels = text.counted(len(tally.kernels), "kernel")
    findings = text.counted(len(tally.findings), "finding")
    return f"{tally.seconds:.0f} of {plan.seconds:g} s: {done}, {kernels}, {findings}"


def for_terminal(tally: FuzzTally, plan: FuzzPlan, stack: Stack, stack_words: Sequence[str]) -> str:
    new = [each for each in _in_order(tally) if not each.advisory]
    known = [each for each in _in_order(tally) if each.advisory]
    devices = " and ".join(dict.fromkeys(mode.device.upper() for mode in plan.modes))
    answer = text.counted(len(new), "new finding") if new else "no new finding"
    answer += f" and {len(known)} known" if known else ""
    answer = answer if tally.checked or tally.findings else "nothing was checked"
    lines = [
        f"torch {stack.torch}, {devices}: {answer} in {extent(tally.calls, len(tally.operators))}"
    ]
    for each in new:
        lines += ["", f"  {each.headline}"]
        lines += text.table(list(_details(each, stack_words)), "    ")
    if known:
        rows = [[each.headline[:60], f"known as {each.advisory}", each.case] for each in known]
        lines += ["", *text.table(rows, "  ")]
    lines += ["", *_remarks(tally, plan)]
    return text.printable("\n".join(lines))


def for_json(tally: FuzzTally, plan: FuzzPlan, stack: Stack) -> dict[str, Any]:
    return {
        "seed": plan.seed,
        "seconds": round(tally.seconds, 1),
        "stack": encode(stack),
        "modes": [mode.name for mode in plan.modes],
        "gpus": len(tally.gpus),
        "calls": tally.calls,
        "checked": tally.checked,
        "waived": dict(tally.waived.most_common()),
        "refused": tally.refused,
        "operators": len(tally.operators),
        "kernels": len(tally.kernels),
        "findings": [
            {**encode(each), "calls": tally.failing_calls[each.cause] or 1}
            for each in _in_order(tally)
        ],
        "unconfirmed": [{"cause": cause, "reason": why} for cause, why in tally.doubts.items()],
        "notes": tally.notes,
        "interrupted": tally.is_interrupted,
    }


def _in_order(tally: FuzzTally) -> list[FuzzFinding]:
    """Silent faults come first."""
    return sorted(tally.findings, key=lambda e: (e.outcome is not Outcome.WRONG, e.operator))


def _details(finding: FuzzFinding, stack_words: Sequence[str]) -> Iterator[list[str]]:
    yield ["when", finding.trigger]
    if finding.workarounds:
        yield ["way round", "; ".join(finding.workarounds)]
    words = ["torchrepro", "run", finding.case, f"--mode={finding.mode}", *stack_words]
    yield ["again", shlex.join(words)]


def _remarks(tally: FuzzTally, plan: FuzzPlan) -> Iterator[str]:
    yield from tally.notes
    if tally.doubts:
        yield f"{text.counted(len(tally.doubts), 'suspect')} could not be confirmed:"
        for cause, why in list(tally.doubts.items())[:_MOST_DOUBTS]:
            yield f"  {cause}: {why}"[:200]
    if tally.waived:
        yield "waived: " + ", ".join(f"{n:,} {name}" for name, n in tally.waived.most_common())
    ending = "interrupted after" if tally.is_interrupted else "took"
    unchecked = text.counted(tally.calls - tally.checked, "call")
    yield (
        f"--seed {plan.seed} {ending} {tally.seconds:.0f} s; {unchecked} went unchecked, "
        f"and torch refused {tally.refused:,} more"
    )
