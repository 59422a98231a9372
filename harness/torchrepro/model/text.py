"""Numbers, tables and users' words as plain terminal text."""

import re
from collections.abc import Callable, Sequence

Progress = Callable[[str], None]
"""It is given a line for the user now and then, while long work goes on."""

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelt out, so that no text can drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def uncoloured(text: str) -> str:
    """Without the colours and bold type that an error's text has for a terminal."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def seconds(value: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if value >= scale or unit == "us":
            break
    return f"{_three_digits(value / scale)} {unit}"


def size(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def at_most(count: int, lines: Sequence[str]) -> list[str]:
    """The first lines, and then one that counts the rest."""
    rest = len(lines) - count
    return [*lines[:count], f"and {rest:,} more"] if rest > 0 else list(lines)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Left-aligned columns, two spaces apart."""
    cleaned = [[printable(each).replace("\n", " ") for each in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cleaned, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cleaned]


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
