"""Users' text in Markdown, where it must stay text."""

import re
from collections.abc import Sequence

from torchrepro.model.text import printable


def code(words: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    words = " ".join(printable(words).split())
    fence = _longer_fence(words, 1)
    pad = " " if "`" in words else ""
    return f"{fence}{pad}{words}{pad}{fence}" if words else ""


def block(words: str) -> str:
    fence = _longer_fence(words, 3)
    return f"{fence}\n{printable(words).strip()}\n{fence}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Every entry of `rows` is set as code."""
    cells = [[code(each).replace("|", "\\|") for each in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *cells])


def _longer_fence(words: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", words))])
