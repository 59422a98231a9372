"""A comparison for a terminal, for a pull request, and for a program."""

from __future__ import annotations

from typing import Any

from torchrepro.codec import encode
from torchrepro.model import markdown, text
from torchrepro.model.comparison import Change, Comparison, Kind
from torchrepro.model.errors import Exit

_TITLES = {
    Kind.NEW_FAILURE: "New failures",
    Kind.CHANGED: "Changed signatures",
    Kind.FIXED: "Fixed",
    Kind.LOST: "Lost coverage",
    Kind.BACKEND: "Changed backend",
    Kind.SLOWER: "Slower",
    Kind.FASTER: "Faster",
    Kind.FIRST_STEP: "First-step time",
    Kind.MEMORY: "Peak memory",
    Kind.ADDED: "New coverage",
}
_MOST_ROWS = {Kind.LOST: 30, Kind.ADDED: 10}


def for_terminal(comparison: Comparison) -> str:
    stack = [[f"  {name}", old, "->", new] for name, old, new in _stack_rows(comparison)]
    parts = [
        [f"old  {comparison.old.id}", f"new  {comparison.new.id}"],
        ["Stack", *text.table(stack)] if stack else ["The stacks are the same."],
    ]
    for title, rows, rest in _sections(comparison):
        lines = text.table([[f"  {label}", f"{old} -> {new}"] for label, old, new in rows])
        parts.append([title, *lines, *([f"  {rest}"] if rest else [])])
    parts.append([*(f"Note: {each}." for each in comparison.remarks), _conclusion(comparison)])
    return text.printable("\n\n".join("\n".join(part) for part in parts))


def for_markdown(comparison: Comparison) -> str:
    ids = f"{markdown.code(comparison.old.id)} to {markdown.code(comparison.new.id)}"
    parts = [f"## torchrepro: {ids}", f"**{_conclusion(comparison)}**"]
    stack = _stack_rows(comparison)
    parts.append(
        markdown.table(["Stack", "Old", "New"], stack) if stack else "The stacks are the same."
    )
    for title, rows, rest in _sections(comparison):
        parts += [f"### {title}", markdown.table(["Cell", "Old", "New"], rows), rest]
    parts.append("\n".join(f"- {markdown.code(each)}" for each in comparison.remarks))
    return "\n\n".join(filter(None, parts))


def for_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "old": encode(comparison.old),
        "new": encode(comparison.new),
        "stack": {name: {"old": a, "new": b} for name, (a, b) in comparison.stack.items()},
        **{kind.value: encode(comparison.of(kind)) for kind in Kind},
        "compared": comparison.compared,
        "still_failing": comparison.still_failing,
        "remarks": list(comparison.remarks),
    }


def _stack_rows(comparison: Comparison) -> list[list[str]]:
    return [[name, old or "none", new or "none"] for name, (old, new) in comparison.stack.items()]


def _sections(comparison: Comparison) -> list[tuple[str, list[list[str]], str]]:
    sections = []
    for kind, title in _TITLES.items():
        if changes := comparison.of(kind):
            shown = changes[: _MOST_ROWS.get(kind)]
            hidden = len(changes) - len(shown)
            rest = f"and {hidden} more; --json lists them" if hidden else ""
            sections.append((f"{title} ({len(changes)})", list(map(_row, shown)), rest))
    return sections


def _row(change: Change) -> list[str]:
    aside = f"{change.ratio:.2f}x" if change.ratio else change.remark
    return [change.label, change.old, change.new + (f" ({aside})" if aside else "")]


def _conclusion(comparison: Comparison) -> str:
    count = {kind: len(comparison.of(kind)) for kind in Kind}
    if comparison.status() is Exit.UNKNOWN:
        return "No cell ran in both, so nothing can be said."
    scope = f"{text.counted(comparison.compared, 'cell')} ran in both"
    scope += f", and {comparison.still_failing} failed in both" if comparison.still_failing else ""
    if comparison.status() is Exit.OK:
        slower = f", but {count[Kind.SLOWER]} got slower" if count[Kind.SLOWER] else ""
        return f"Nothing broke{slower}. {scope}."
    harms = {
        "newly failing": count[Kind.NEW_FAILURE],
        "failing in another way": count[Kind.CHANGED],
        "no longer checked": count[Kind.LOST],
    }
    listed = ", ".join(f"{number} {what}" for what, number in harms.items() if number)
    return f"Not safe as it stands: {listed}. {scope}."
