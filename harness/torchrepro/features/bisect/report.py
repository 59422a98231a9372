"""A bisect's answer: Markdown to paste into an upstream issue, or JSON."""

from typing import Any

from torchrepro.features.bisect.results import Bisection, Flip, FlipSide
from torchrepro.model import markdown
from torchrepro.model.cells import signatures
from torchrepro.model.markdown import code
from torchrepro.model.versions import PART_NAMES
from torchrepro.shared.codec import encode

_MOST_NAMED = 10
_VERBS = {
    "break": "breaks",
    "fix": "is fixed",
    "change": "fails in another way",
    "slowdown": "slows down",
    "speedup": "speeds up",
}


def for_json(found: Bisection) -> dict[str, Any]:
    """The first flip's fields stand at the top, and are null when there is none."""
    first = encode(found.flips[0]) if found.flips else {"before": None, "after": None}
    return {**first, **encode(found), "tried": {each[0]: each[1] for each in found.tried}}


def for_markdown(found: Bisection, command: str) -> str:
    cell = code(found.title)
    parts = [part for flip in found.flips for part in _flip(cell, flip, found.id.device)]
    if not found.flips:
        parts.append(f"## No change found in {cell}: {found.why_not}")
        if found.untried:
            parts.append(
                f"A bug may have come and gone. Add `--scan` to try the {found.untried} in between."
            )
        if found.unanswered:
            names = ", ".join(map(code, found.unanswered))
            parts.append(
                f"These gave no answer, so the change may lie among them: {names}. "
                "If they lack a package, add it by `--with`."
            )
    if found.also_changed:
        names = ", ".join(map(code, found.also_changed[:_MOST_NAMED]))
        more = " and more" if len(found.also_changed) > _MOST_NAMED else ""
        parts.append(f"The oldest and newest versions also differ in {names}{more}.")
    if found.warning:
        parts.insert(0, f"**Warning:** {code(found.warning)}")
    if found.flaky:
        parts.append(
            "The case is flaky, so a version counts as failing if any of its tries failed."
        )
    parts.append(markdown.table(["Tried", "Result"], found.tried))
    if found.source:
        parts.append(f"Original report: {code(found.source)}")
    return "\n\n".join([*parts, "To repeat this:", markdown.block(command)])


def _flip(cell: str, flip: Flip, device: str) -> list[str]:
    before, after = flip.before, flip.after
    old, new = _version(before, after), _version(after, before)
    where = f"after {code(old)}, by {code(new)}" if flip.untested else f"in {code(new)}"
    if before.torch == after.torch and before.cudnn != after.cudnn:
        device = "cuda"
    rows = [
        [label, each.stack.brief(device), signatures.headline(each.outcome, each.signature)]
        for label, each in (("before", before), ("after", after))
    ]
    parts = [
        f"## {cell} {_VERBS[flip.kind]} {where}",
        markdown.table(["", "Stack", "Outcome"], rows),
    ]
    if flip.untested:
        names = ", ".join(map(code, flip.untested))
        parts.append(f"This is a range, because these versions gave no answer: {names}.")
    if flip.blame_reason:
        culprit = (
            f"{PART_NAMES[flip.blame]} is to blame" if flip.blame else "Which of them is unknown"
        )
        parts.append(
            f"This step changed both torch and cuDNN. {culprit}: {code(flip.blame_reason)}."
        )
    parts.append(_confirmation(flip))
    failing = before if flip.kind in ("fix", "speedup") else after
    where_raised = [f"at {failing.location}"] if failing.location else []
    lines = [*failing.stack.lines(), "", *where_raised, failing.message or ""]
    return [*parts, markdown.block("\n".join(lines))]


def _confirmation(flip: Flip) -> str:
    if not flip.confirmed:
        return "**Fresh interpreters did not confirm this.** It may be flaky: raise `--repeat`."
    if flip.before_ran_once:
        return "The new version failed both before and after the old one passed."
    return "Both sides were confirmed in fresh interpreters."


def _version(side: FlipSide, other: FlipSide) -> str:
    if side.torch != other.torch:
        return f"torch {side.torch}"
    return f"cuDNN {side.cudnn}" if side.cudnn != other.cudnn else side.name
