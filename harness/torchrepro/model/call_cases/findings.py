"""The case file of a call that was found to be faulty."""

import math
import re

from torchrepro.model.call_cases import any_call, kernels, source
from torchrepro.model.cells import signatures
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.messages.outcomes import Element, FaultKind, Outcome


def stem(found: Investigation, operator: str | None = None) -> str:
    """What its case is called, but for a number that tells it from others."""
    if found.call.kernel:
        return found.call.name.removeprefix("call_") + "_fault"
    name = re.sub(r"\W+", "_", operator or found.call.name).strip("_").lower()
    if found.call.compiled:
        return f"compiled_{name}"
    return f"{name}_call" if found.call.source or name in ("tensors", "case") else name


def symptom(judgement: Judgement) -> str:
    """As the rest of a sentence that starts with the operator's name."""
    if judgement.outcome is Outcome.ERROR and judgement.error:
        return f"raises {signatures.shown(signatures.of_message(judgement.error))}"
    return judgement.words


def trigger(found: Investigation) -> str:
    if not (found.reproduces or found.trigger):
        return "unknown"
    return "; ".join(found.trigger) or "any sizes and layouts that were tried"


def render(
    name: str, found: Investigation, origin: str, operator: str, tensors_file: str | None = None
) -> str:
    call, judgement = found.call, found.judgement
    if call.kernel:
        title = f"{operator} {symptom(judgement)}."
        return kernels.render(name, found, origin, title, tensors_file)
    watched = tuple(each.output for each in judgement.faults if each.kind is FaultKind.OUTSIDE)
    draft = any_call.draft(
        call,
        seed=found.seed,
        has_values=bool(tensors_file),
        watched=watched,
        checks_gradient=judgement.fails_finite_differences,
    )
    if call.returns_one and any(each.kind is FaultKind.SHAPE for each in judgement.faults):
        draft.step.append('assert y is not None, "it returned None"')
    if judgement.inexact:
        draft.step += _against_exact_value("y" if call.returns_one else "y[0]", judgement.inexact)
    options = ["fresh=True"] if judgement.outcome is Outcome.CRASH else []
    if judgement.outcome is Outcome.TIMEOUT and call.device == "cpu":
        # On busy cores, a kernel whose threads meet once for each row only seems to hang.
        options.append("threads=1")
    if judgement.error:
        options.append(f"symptom={signatures.shown(signatures.of_message(judgement.error))!r}")
    if found.workarounds:
        options.append(f"workaround={'; or '.join(found.workarounds)!r}")
    title = f"{operator} {symptom(judgement)}. Trigger: {trigger(found)}."
    comments = [f"It was seen in mode {call.mode}."]
    if not found.reproduces and not tensors_file:
        comments.append("These made-up values do not show the fault.")
    case = source.case(name, draft, options, title, comments)
    definitions = [*any_call.definitions(call), case]
    return source.module([source.quoted(origin)], definitions, tensors_file)


def _against_exact_value(result: str, element: Element) -> list[str]:
    """The float64 reference shares such a fault, so the case states the right value."""
    exact, gap = float(element.expected), abs(float(element.got) - float(element.expected))
    slack = gap / 2 if math.isfinite(gap) else abs(exact) / 100 if math.isfinite(exact) else 0.0
    return [
        "if not make.is_reference:",
        f"    parts = torch.view_as_real({result}) if {result}.is_complex() else {result}",
        f"    own, exact = parts[{element.index}].item(), float({element.expected!r})",
        f'    assert own == exact or abs(own - exact) < {slack:.3g}, "it is not the exact value"',
    ]
