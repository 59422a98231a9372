"""A recording as an ordinary case file: one function for each distinct call."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from torchrepro.model import text
from torchrepro.model.call_cases import recorded, source
from torchrepro.model.cells import signatures
from torchrepro.model.programs.recordings import CallEnding, FailedCall, PlacedCall, Recording
from torchrepro.shared.calls.description import Call

FORMAT = 1
MARK = '"""Captured by torchrepro'


def names(calls: Sequence[PlacedCall]) -> list[str]:
    counts: Counter[str] = Counter()
    found = []
    for name in (recorded.name(each.call) for each in calls):
        counts[name] += 1
        found.append(f"{name}_{counts[name]}")
    return found


def headline(message: str) -> str:
    """An error's first sentence. The advice that follows it is long, and changes."""
    return re.split(r"\n|(?<=[a-zA-Z_]{3})\. (?=[A-Z])", message)[0][:300]


def render(
    recording: Recording,
    program: str,
    tensors_file: str | None = None,
    redact: Callable[[str], str] = str,
) -> str:
    cases = [
        _case(name, each, redact, has_values=bool(tensors_file) and each is recording.failure)
        for name, each in zip(names(recording.calls), recording.calls, strict=True)
    ]
    origin = f"from {source.quoted(program)}, on torch {recording.torch}"
    docstring = [
        f"{MARK[3:]} (format {FORMAT}) {origin}.",
        "",
        "Each case is one distinct call. Its arguments are the sizes that `shrink` reduces.",
    ]
    return source.module(docstring, cases, tensors_file)


def _case(name: str, placed: PlacedCall, redact: Callable[[str], str], *, has_values: bool) -> str:
    call, failure = placed.call, placed if isinstance(placed, FailedCall) else None
    draft = recorded.draft(call, has_values=has_values)
    if _spare_gib(failure):
        draft.parameters.append("spare_gib=0.0")
        draft.set_up += ["if spare_gib:", "    make.cap_memory(int(spare_gib * 2**30))"]
    rows = [*placed.rows, ["mode", call.mode]]
    passes = ("forward", "forward and backward", "forward, backward and second backward")
    how = "one operator" if call.is_overload else passes[call.order]
    title = f"{recorded.name(call)}, {how}, at {placed.line.split('   ')[0]}."
    if failure:
        rows.insert(0, ["failed", headline(failure.message)])
    comments = [redact(line) for line in text.table(rows)]
    return source.case(name, draft, _options(call, failure, redact), redact(title), comments)


def _options(call: Call, failure: FailedCall | None, redact: Callable[[str], str]) -> list[str]:
    options = [f'family="{recorded.family(call)}"']
    if failure and failure.ending in (CallEnding.RAISED, CallEnding.CAUGHT):
        options.append(f"symptom={signatures.of_message(redact(headline(failure.message)))!r}")
    if spare := _spare_gib(failure):  # Run alone, the call would have the whole card.
        options.append(f'variants={{"reported": {{}}, "low_memory": {{"spare_gib": {spare}}}}}')
    if failure and failure.ending is CallEnding.DIED:
        options.append("fresh=True")
    return options


def _spare_gib(failure: FailedCall | None) -> float | None:
    """The GPU's free memory, if the call failed with little of it."""
    memory = failure.gpu_memory if failure else None
    return max(round(memory.free / 2**30, 3), 0.001) if memory and memory.is_nearly_full else None
