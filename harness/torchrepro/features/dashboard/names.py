"""Users' text in the places where it could be taken for something else."""

import functools
import hashlib
import re

from torchrepro.model import text

_PLAIN = re.compile(r"[a-z0-9]([a-z0-9_.-]{0,78}[a-z0-9_])?")


@functools.cache
def slug(*parts: str | None) -> str:
    """A file name and a URL. Different parts give different ones, even where case is ignored."""
    if len(parts) == 1 and _PLAIN.fullmatch(name := parts[0] or "") and "--" not in name:
        return name
    words = re.sub(r"[^a-z0-9_]+", "-", " ".join(filter(None, parts)).lower())[:60].strip("-")
    return f"{words or 'x'}--{hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]}"


def shown(words: str) -> str:
    """Free of all that UTF-8 or XML cannot hold."""
    if words.isascii() and words.isprintable():
        return words
    return re.sub("[\ufffe\uffff]", "\ufffd", text.printable(words))


def web_link(address: str | None) -> str | None:
    return address if address and re.fullmatch(r"https?://[^\s\x00-\x1f\\]+", address) else None


@functools.lru_cache(maxsize=1 << 12, typed=True)
def spreadsheet_cell(value: object) -> object:
    """Quoted wherever a field could start, as some locales split on semicolons."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|[;\t\n])(?=[\s\"]*[=+\-@])", r"\1'", shown(value))


def natural(words: str) -> list[tuple[int, str]]:
    """A sort key under which 2.9 comes before 2.10."""
    parts = re.findall(r"[0-9]{1,18}|[^0-9]+", words)
    return [(int(part), "") if part[0] in "0123456789" else (-1, part) for part in parts]
