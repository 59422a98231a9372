"""The generated file: JSON, with a line for each thing that a variant did on one hardware."""

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torchrepro.model import migrations
from torchrepro.model.advisories.deriving import in_order
from torchrepro.model.advisories.records import (
    Advisories,
    Advisory,
    Release,
    Sighting,
    Versions,
    release,
)
from torchrepro.model.cells.failures import Failure
from torchrepro.model.errors import UserError
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.outcomes import JUDGE_VERSION

FORMAT = 1
_WRITER = "tools/derive_advisories.py"
_ABOUT = f"Derived from the published runs by {_WRITER}. Do not edit."


@dataclass(frozen=True)
class _Line:
    variant: str
    modes: tuple[str, ...]
    hardware: str
    judge: int
    torch: str
    """Releases, with spaces between them."""
    cudnn: str | None = None
    package: str | None = None
    releases: str | None = None
    """Of `package`. `torch` is then empty, so a reader that knows no packages sees no result."""
    matches_report: bool = False
    failure: Failure | None = None


@dataclass(frozen=True)
class _StoredCase:
    file: str
    trigger: str
    results: tuple[_Line, ...]
    source: str | None = None
    workaround: str | None = None
    crash_messages: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Document:
    runs: tuple[str, ...]
    torch: tuple[str, ...]
    cudnn: tuple[str, ...]
    cases: Mapping[str, _StoredCase]


def dumps(advisories: Advisories) -> str:
    head = {
        "format": FORMAT,
        "about": _ABOUT,
        "torch": [str(each) for each in advisories.torch],
        "cudnn": [str(each) for each in advisories.cudnn],
    }
    runs = ",\n".join(f"  {json.dumps(each)}" for each in advisories.runs)
    entries = ",\n".join(map(_entry, advisories.by_case.values()))
    return f'{{\n{_pairs(head, " ")} "runs": [\n{runs}\n ],\n "cases": {{\n{entries}\n }}\n}}\n'


def loads(content: str, file: str) -> Advisories:
    try:
        document = decode(_Document, migrations.readable(json.loads(content), FORMAT))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}: {error}. `python {_WRITER}` writes it anew") from None
    by_case = {
        name: Advisory(
            name,
            e.file,
            e.source,
            e.trigger,
            e.workaround,
            in_order(_sightings(e.results)),
            e.crash_messages,
        )
        for name, e in document.cases.items()
    }
    measured = (tuple(map(release, each)) for each in (document.torch, document.cudnn))
    return Advisories(by_case, document.runs, *measured)


def _entry(advisory: Advisory) -> str:
    facts = {key: getattr(advisory, key) for key in ("file", "source", "trigger", "workaround")}
    facts |= {"crash_messages": advisory.crash_messages} if advisory.crash_messages else {}
    lines = ",\n".join(f"    {json.dumps(_lean(encode(each)))}" for each in _lines(advisory))
    name = json.dumps(advisory.case)
    return f'  {name}: {{\n{_pairs(facts, "   ")}   "results": [\n{lines}\n   ]\n  }}'


def _pairs(fields: Mapping[str, object], indent: str) -> str:
    return "".join(f'{indent}"{key}": {json.dumps(value)},\n' for key, value in fields.items())


def _lean(value: Any) -> Any:
    """Without the keys that hold their defaults."""
    if isinstance(value, list):
        return list(map(_lean, value))
    if isinstance(value, dict):
        return {k: _lean(v) for k, v in value.items() if v is not False and v not in (None, [])}
    return value


def _lines(advisory: Advisory) -> Iterator[_Line]:
    releases: dict[tuple[_Line, str], list[str]] = defaultdict(list)
    for s in advisory.sightings:
        cudnn = str(s.versions.cudnn) if s.versions.cudnn else None
        seen = (advisory.package, None, s.matches_report, s.failure)
        line = _Line(s.variant, (), s.hardware, JUDGE_VERSION, "", cudnn, *seen)
        releases[line, s.mode].append(str(s.versions.order[0]))
    modes: dict[_Line, list[str]] = defaultdict(list)
    for (line, mode), found in releases.items():
        listed: dict[str, Any] = {"releases" if line.package else "torch": " ".join(found)}
        modes[dataclasses.replace(line, **listed)].append(mode)
    return (dataclasses.replace(line, modes=tuple(found)) for line, found in modes.items())


def _sightings(lines: tuple[_Line, ...]) -> Iterator[Sighting]:
    for line in lines:
        cudnn = release(line.cudnn) if line.cudnn else None
        seen = (line.failure, line.matches_report)
        found = [Versions(release(each), cudnn) for each in line.torch.split()]
        for each in line.releases.split() if line.releases else ():
            found.append(Versions(None, package=Release(line.package or "", release(each))))
        for mode, versions in itertools.product(line.modes, found):
            yield Sighting(line.variant, mode, line.hardware, versions, *seen)
