"""A comparison for a terminal, for a pull request, and for a program."""

from typing import Any

from torchrepro.model import markdown, text
from torchrepro.model.changes import paired_times
from torchrepro.model.changes.time_changes import Reading
from torchrepro.model.summaries.comparison import Change, ChangeKind, RunComparison
from torchrepro.shared.codec import encode

_TITLES = {
    ChangeKind.NEW_FAILURE: "New failures",
    ChangeKind.CHANGED: "Changed signatures",
    ChangeKind.REJUDGED: "Judged differently, by another version of the judge",
    ChangeKind.UNDECIDED: "Could not be compared",
    ChangeKind.FIXED: "Fixed",
    ChangeKind.LOST: "Lost coverage",
    ChangeKind.BACKEND: "Changed backend",
    ChangeKind.SLOWER: "Slower",
    ChangeKind.FASTER: "Faster",
    ChangeKind.FIRST_STEP: "First-step time",
    ChangeKind.MEMORY: "Peak memory",
    ChangeKind.ADDED: "New coverage",
}
_MOST_ROWS = {ChangeKind.LOST: 30, ChangeKind.UNDECIDED: 30, ChangeKind.ADDED: 10}
_PAIRED = "Every ratio, from samples taken in turn"
_PAIRED_COLUMNS = ["Cell", "Time", "Old", "New", "Ratio", "95% interval", "Pairs", "Verdict"]


def for_terminal(comparison: RunComparison) -> str:
    stack = [[name, old, "->", new] for name, old, new in _stack_rows(comparison)]
    parts = [
        [f"old  {comparison.old.id}", f"new  {comparison.new.id}"],
        ["Stack", *text.table(stack, "  ")] if stack else ["The stacks are the same."],
    ]
    if rows := _paired_rows(comparison):
        parts.append([_PAIRED, *text.table([_PAIRED_COLUMNS, *rows], "  ")])
    for title, rows, rest in _sections(comparison):
        lines = text.table([[label, f"{old} -> {new}"] for label, old, new in rows], "  ")
        parts.append([title, *lines, *([f"  {rest}"] if rest else [])])
    parts.append([*(f"Note: {each}." for each in comparison.remarks), comparison.move.conclusion])
    return text.printable("\n\n".join("\n".join(part) for part in parts))


def for_markdown(comparison: RunComparison) -> str:
    ids = f"{markdown.code(comparison.old.id)} to {markdown.code(comparison.new.id)}"
    parts = [f"## torchrepro: {ids}", f"**{comparison.move.conclusion}**"]
    stack = _stack_rows(comparison)
    parts.append(
        markdown.table(["Stack", "Old", "New"], stack) if stack else "The stacks are the same."
    )
    for title, rows, rest in _sections(comparison):
        parts += [f"### {title}", markdown.table(["Cell", "Old", "New"], rows), rest]
    if rows := _paired_rows(comparison):
        parts += [f"### {_PAIRED}", markdown.table(_PAIRED_COLUMNS, rows)]
    parts.append("\n".join(f"- {markdown.code(each)}" for each in comparison.remarks))
    return "\n\n".join(filter(None, parts))


def for_json(comparison: RunComparison) -> dict[str, Any]:
    move = comparison.move
    return {
        "verdict": move.verdict,
        "conclusion": move.conclusion,
        "old": encode(comparison.old),
        "new": encode(comparison.new),
        "stack": {name: {"old": a, "new": b} for name, (a, b) in comparison.stack.items()},
        **{kind.value: encode(comparison.of(kind)) for kind in ChangeKind},
        "ratios": [
            {
                **cell._asdict(),
                "clock": each.clock.value,
                "old_s": each.old,
                "new_s": each.new,
                "ratio": each.ratio,
                "interval": encode(each.interval),
                "pairs": times.pairs,
                "verdict": _verdict(each),
            }
            for cell, times in comparison.paired.items()
            for each in times.readings
        ],
        "compared": move.compared,
        "still_failing": move.still_failing,
        "untimed": move.untimed,
        "remarks": list(comparison.remarks),
    }


def _stack_rows(comparison: RunComparison) -> list[list[str]]:
    return [[name, old or "none", new or "none"] for name, (old, new) in comparison.stack.items()]


def _sections(comparison: RunComparison) -> list[tuple[str, list[list[str]], str]]:
    sections = []
    for kind, title in _TITLES.items():
        if changes := comparison.of(kind):
            shown = changes[: _MOST_ROWS.get(kind)]
            hidden = len(changes) - len(shown)
            rest = f"and {hidden} more; --json lists them" if hidden else ""
            sections.append((f"{title} ({len(changes)})", list(map(_row, shown)), rest))
    return sections


def _row(change: Change) -> list[str]:
    parts = [change.ratio and f"{change.ratio:.2f}x", _range(change.interval), change.remark]
    aside = ", ".join(str(each) for each in parts if each)
    return [change.label, change.old, change.new + (f" ({aside})" if aside else "")]


def _range(interval: tuple[float, float] | None) -> str:
    return "{:.2f} to {:.2f}".format(*interval) if interval else ""


def _paired_rows(comparison: RunComparison) -> list[list[str]]:
    return [
        [
            cell.label,
            each.clock.value,
            text.seconds(each.old),
            text.seconds(each.new),
            f"{each.ratio:.2f}x",
            _range(each.interval),
            str(times.pairs),
            _verdict(each),
        ]
        for cell, times in comparison.paired.items()
        for each in times.readings
    ]


def _verdict(reading: Reading) -> str:
    if reading.moved:
        return "slower" if reading.ratio > 1 else "faster"
    return "in doubt" if paired_times.is_in_doubt(reading) else "same"
