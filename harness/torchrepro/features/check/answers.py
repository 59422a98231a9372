"""A check's answer in words, which the terminal and Markdown then lay out."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torchrepro.model import text
from torchrepro.model.call_cases import findings as cases
from torchrepro.model.cells import modes
from torchrepro.model.programs.checks import Checked, Finding
from torchrepro.model.programs.coverage import Coverage, UncheckedCalls, WaivedRuns
from torchrepro.shared.calls.kernels import Basis, Relation
from torchrepro.shared.logs.check_log import Cause, Level, NonFinite, Origin, Reach
from torchrepro.shared.logs.watch_log import CallSite

_MOST_NAMED = 4
_CAUSES = {
    Cause.KERNEL: "{} made it from finite inputs, and its kernel is wrong",
    Cause.MATHEMATICS: "{} made it, and rightly: float64 does too",
    Cause.GIVEN: "it came in with the data, a weight or a constant, and {} first read it",
    Cause.UNJUDGED: "{} made it from finite inputs, but could not be judged",
    Cause.UNKNOWN: "it was made in a part of the step that ran unchecked",
}
_REMEDIES = {
    Cause.KERNEL: "avoid that kernel, as its finding says",
    Cause.MATHEMATICS: "keep its inputs inside its domain, with a clamp or a small epsilon",
    Cause.GIVEN: "look for it in that step's batch and in the weights that were loaded",
    Cause.UNJUDGED: "run again with --every-call, or compute that line in float32",
    Cause.UNKNOWN: "run again with --every-call",
}
_REACHES = {
    Reach.PADDING: "no loss or gradient; they lie in rows that are wholly masked",
    Reach.NOTHING: "no loss or output; each is masked or overwritten",
}
_INTERPRETED = {
    True: "its source: Triton's interpreter shows the fault too",
    False: "Triton's compiler or a race: it is right in the interpreter",
}
_BASES = {
    Basis.REFERENCE: ("kernels", "held to your reference"),
    Basis.FORMULA: ("kernels", "held to a well-known formula"),
    Basis.CONSISTENCY: ("consistent", "tested for consistency only, with no reference"),
    Basis.SURROGATE: ("surrogate", "a gradient that is not the derivative, taken as meant"),
}
_OF_STATE: dict[Relation | None, str] = {
    Relation.STALE_CAST: "leave autocast before the weights change, or give it cache_enabled=False",
    Relation.WRITTEN_TWICE: "keep that layer out of the checkpoint; torch does this by design",
    Relation.UNREDUCED: "do not change a sharded module's result in place",
    Relation.RECOMPUTED: "change no state in it, and draw only under preserve_rng_state",
    Relation.SOURCE: "leave that part uncompiled, with torch.compiler.disable",
    Relation.DROPPED_CAST: "set torch._inductor.config.emulate_precision_casts; it is by design",
    Relation.HOOK: "end the compiled function at that tensor; torch does this by design",
    Relation.STALE_MEMORY: "keep that tensor on the GPU and copy_ into it, or capture again",
    Relation.OVERWRITTEN_RESULT: "clone the result, and run its backward, before the next call",
    Relation.REPLICAS: "call the wrapper itself, not its .module, and wrap the finished model",
    Relation.UNTRAINED: "give it use_reentrant=False; torch does this by design",
    Relation.UNEXCHANGED: "use that of torch.distributed.nn.functional; torch does this by design",
    Relation.SPOILT_INPUT: "give it a clone",
    Relation.STALE_SAVED: "write to a clone, or only after the backward pass",
    Relation.UPDATED_TWICE: "list a tied weight once",
    Relation.SHARED_STATE: "load a copy.deepcopy of the state_dict",
    Relation.SHARED_GRADIENT: "give each weight a clone of its gradient after the backward pass",
    Relation.REPLACED_WEIGHT: "make the optimizer after the model is loaded, moved and wrapped",
}

Rows = list[tuple[str, str]]


@dataclass(frozen=True)
class Item:
    title: str
    place: CallSite | None = None
    rows: Rows = field(default_factory=list)


@dataclass(frozen=True)
class Answer:
    headline: str
    items: list[Item]
    remarks: Rows


def of_check(checked: Checked, stack_words: Sequence[str] = ()) -> Answer:
    coverage, count = checked.coverage, len(checked.findings)
    verdict = text.counted(count, "faulty call") if count else "no faulty call"
    verdict += f" among {coverage.checked:,} checked"
    if left := coverage.calls - coverage.checked:
        verdict += f" ({left:,} unchecked)"
    items = of_findings(checked.findings, stack_words)
    spoilt = checked.non_finite
    is_red = bool(count or (spoilt and spoilt.is_failure))
    if spoilt:
        items.append(of_non_finite(spoilt))
    if is_red and not count:
        verdict = f"{items[0].title}; {verdict}"
    elif checked.doubt and not is_red:
        verdict = f"nothing can be said, as {checked.doubt}"
    items += of_findings(checked.harmless, stack_words, "harmless: ")
    remarks = [("so far", f"no faulty call among {coverage.checked:,} checked")]
    remarks = remarks if checked.doubt and coverage.checked and not is_red else []
    if checked.doubt and is_red:
        remarks.append(("incomplete", checked.doubt))
    if checked.other_python:
        remarks.insert(0, ("python", f"the command picked its own: {checked.other_python}"))
    remarks += [*accepted(checked), *_kernels(checked), *unchecked(coverage)]
    remarks += [*_reached(checked), *_extent(checked)]
    return Answer(f"{checked.program}{_on(checked)}: {verdict}", items, remarks)


def _on(checked: Checked) -> str:
    devices = ["CUDA" if each == "cuda" else "CPU" for each in checked.devices]
    if checked.stack and checked.stack.gpu:
        devices = [checked.stack.gpu]
    return " on " + ", ".join([versions(checked), *devices]) if checked.stack else ""


def versions(checked: Checked) -> str:
    stack = checked.stack
    if stack is None:
        return "a stack on which torch was not imported"
    return f"torch {stack.torch}" + (f" with cuDNN {stack.cudnn}" if stack.cudnn else "")


def of_findings(
    findings: Sequence[Finding], stack_words: Sequence[str], label: str = ""
) -> list[Item]:
    groups: dict[tuple[str, object], list[Finding]] = {}
    for each in findings:
        cause = each.known.case if each.known else each.judgement.relation
        groups.setdefault((each.operator, cause), []).append(each)
    items = []
    for first, *others in groups.values():
        name = (
            "compiled " if first.level is Level.GRAPH and first.investigation else ""
        ) + first.operator
        title = f"{label}{name} {cases.symptom(first.judgement)}"
        items.append(Item(title, first.place, list(_rows(first, others, stack_words))))
    return items


def _rows(
    finding: Finding, others: Sequence[Finding], stack_words: Sequence[str]
) -> Iterator[tuple[str, str]]:
    found, known = finding.investigation, finding.known
    if context := context_of(finding.place, finding.step, finding.ranks):
        yield "in", context
    if finding.kernel and finding.kernel.provenance.words:
        yield "from", finding.kernel.provenance.words
    if finding.kernel and finding.kernel.evidence and finding.kernel.evidence.name:
        yield "held to", finding.kernel.evidence.name
    if others:
        yield "also at", some([each.place.line for each in others])
    if detail := finding.detail:
        yield "what", detail.strip().splitlines()[0]
    if finding.judgement.harm:
        yield "harms", finding.judgement.harm
    if finding.fails_interpreted is not None:
        yield "cause", _INTERPRETED[finding.fails_interpreted]
    if finding.reach is not Reach.UNKNOWN:
        yield "reaches", _REACHES.get(finding.reach, finding.reach.value)
    if found and found.trigger:
        yield "when", cases.trigger(found)
    if known:
        yield "known as", f"{known.case}: {known.words}"
    if found and found.workarounds:
        yield "way round", "; or ".join(found.workarounds)
    elif known and known.workaround:
        yield "way round", f"{known.workaround} (from its report, and not tried here)"
    elif advice := _OF_STATE.get(finding.judgement.relation):
        yield "way round", advice
    if found and finding.case:
        mode = f"--mode={modes.of_call(found.call).name}"
        yield "again", shlex.join(["torchrepro", "run", finding.case, mode, *stack_words])
        if found.needs_values and not finding.values_file:
            yield "note", "the fault needs the program's own values; --save-tensors saves them"
        elif finding.case_fails is False:
            yield "note", "the case passes alone, so the fault needs more of the program"
    if finding.case_error:
        yield "note", f"its case could not be written to {finding.case_error}"


def context_of(place: CallSite, step: int | None, ranks: Sequence[int] = ()) -> str:
    parts = [
        place.module,
        place.inside,
        place.backward and "the backward pass",
        step and f"step {step + 1}",
        ranks and ("ranks " if ranks[1:] else "rank ") + some(list(map(str, ranks))),
    ]
    return ", ".join(str(each) for each in parts if each)


def of_non_finite(found: NonFinite) -> Item:
    origin = found.origin
    why = _CAUSES[origin.cause].format(origin.operator or "an operator")
    if origin.dtype:
        why = (
            f"{origin.operator} overflows {origin.dtype}, which cannot hold {origin.magnitude:.1e}"
        )
    rows = [("why", why), ("in", context_of(origin.place, None) if origin.place else "")]
    title = f"{found.what.value} became {found.value} in step {found.step + 1}"
    if found.is_recovered:
        title += ", and the GradScaler recovered"
    rows.append(("remedy", remedy(origin)))
    return Item(title, origin.place, [each for each in rows if each[1]])


def remedy(origin: Origin) -> str:
    if origin.dtype == "float16":
        return (
            "compute this line in float32 or bfloat16, outside autocast, or scale its inputs down"
        )
    if origin.dtype:
        return "scale or clamp its inputs, or work with their logarithms"
    return _REMEDIES[origin.cause]


def accepted(checked: Checked) -> Iterator[tuple[str, str]]:
    names = [f"{each.operator} at {each.place.line}" for each in checked.accepted]
    names += [_named(each) for each in checked.coverage.unchecked if each.is_accepted]
    if names:
        yield "accepted", some(names)


def _kernels(checked: Checked) -> Iterator[tuple[str, str]]:
    for basis, (label, words) in _BASES.items():
        own = (e for e in checked.kernels if e.evidence.basis is basis and not e.is_faulty)
        names = (e.operator + (f" ({e.evidence.name})" if e.evidence.name else "") for e in own)
        if distinct := list(dict.fromkeys(names)):
            yield label, f"{some(distinct)}: {words}"


def _reached(checked: Checked) -> Iterator[tuple[str, str]]:
    shown = {each.known.case for each in checked.findings if each.known}
    near = [e for e in checked.reached if e.known.status.is_present and e.known.case not in shown]
    near = [each for each in near if not each.known.needs_extreme_values]
    near.sort(key=lambda each: not each.known.is_silent)
    for each in near[:_MOST_NAMED]:
        yield "could meet", f"{each.known.case} at {each.place.line}: {each.known.words}"
    if near[_MOST_NAMED:]:
        yield "could meet", some([each.known.case for each in near[_MOST_NAMED:]])


def unchecked(coverage: Coverage) -> Iterator[tuple[str, str]]:
    waived: dict[str, list[WaivedRuns]] = {}
    for own in coverage.waived:
        waived.setdefault(own.reason, []).append(own)
    groups: dict[tuple[str, str], list[str]] = {}
    for each in coverage.gaps:
        groups.setdefault(("gap", each.why.words), []).append(_named(each))
    for each in coverage.unchecked:
        if not (each.why.reason.is_gap or each.why.reason.is_waiver):
            groups.setdefault(("unchecked", each.why.words), []).append(each.operator)
    for (label, words), names in list(groups.items())[: 2 * _MOST_NAMED]:
        yield label, f"{some(names)}: {words}"
    if len(groups) > 2 * _MOST_NAMED:
        yield "", "and more, which --json lists"
    for reason, alike in waived.items():
        runs = text.counted(sum(each.runs for each in alike), "run")
        yield "waived", f"{runs} of {some([each.operator for each in alike])}: {reason}"
    if coverage.gaps:
        yield "next", "to live with these gaps, run again with --accept"


def _named(row: UncheckedCalls) -> str:
    return f"{row.operator} at {row.place.line}" if row.place else row.operator


def _extent(checked: Checked) -> Iterator[tuple[str, str]]:
    if checked.steps:
        words = f"{text.counted(checked.steps, 'step')}, {checked.watched_steps:,} of them watched"
        words += f", in {checked.processes} processes" if checked.processes > 1 else ""
        yield "ran", words + ("; --steps then stopped it" if checked.ending.stopped else "")


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more
