"""Finding the advisories: all of the bundled ones, or that of one case."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrepro.model.advisories import file_format, questions, report
from torchrepro.model.advisories.advice import CheckReport
from torchrepro.model.advisories.effects import MoveTable
from torchrepro.model.advisories.records import Advisories, Advisory
from torchrepro.model.errors import UserError
from torchrepro.services import catalog, files
from torchrepro.shared.codec import decode
from torchrepro.shared.messages.case_info import CaseInfo

FILE = "advisories.json"
MOVES_FILE = "moves.json"
_MOST_BYTES = 32 << 20


def bundled() -> Advisories:
    return _read_once(catalog.shipped("cases") / FILE)


def moves() -> MoveTable:
    """Between the published stacks."""
    return decode(MoveTable, json.loads((catalog.shipped("cases") / MOVES_FILE).read_bytes()))


def read_check(path: Path) -> CheckReport:
    try:
        return decode(CheckReport, json.loads(files.read_text(path, _MOST_BYTES)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not the output of `torchrepro check --json`: {error}") from None


def advisories(
    torch: str | None = None,
    cudnn: str | int | None = None,
    packages: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """The known faults that these versions have or may have, as `advisories --json` lists them.

    Raises `ValueError` for a version that no release could have.
    """
    packages = packages or {}
    if any(isinstance(each, float) for each in (torch, cudnn, *packages.values())):
        raise ValueError("put a version in quotes, or 2.10 would read as 2.1")
    try:
        torch, cudnn = (None if each is None else str(each) for each in (torch, cudnn))
        named = [(name, str(version)) for name, version in packages.items()]
        asked = questions.question(bundled(), torch, cudnn, named)
    except UserError as error:
        raise ValueError(str(error)) from None
    return report.for_json(questions.answers(bundled(), asked))


def is_bundled(path: Path) -> bool:
    """Whether a case's file is in the suite, be that the installed one or a checkout's."""
    suite = path.resolve().parent.parent
    return suite.name == "cases" and (suite / FILE).is_file()


def of_case(path: Path, name: str) -> Advisory | None:
    """The file lies at the top of the suite that it describes, so a namesake elsewhere has none.

    A checkout's cases therefore get the checkout's advisories, even under an installed harness.
    """
    if not is_bundled(path):
        return None
    path = path.resolve()
    suite = path.parent.parent
    found = _read_once(suite / FILE).by_case.get(name)
    return found if found and suite / found.file == path else None


def with_seen(case: CaseInfo) -> CaseInfo:
    """A bundled case is `seen` if a published run shows its report's failure."""
    advisory = of_case(Path(case.path), case.name)
    return dataclasses.replace(case, seen=True) if advisory and advisory.is_seen else case


def read(path: Path) -> Advisories:
    return file_format.loads(files.read_text(path, _MOST_BYTES), str(path))


_read_once = functools.cache(read)
