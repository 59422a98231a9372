"""A faulty call's case file: writing it under a name that no other file has, and running it."""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path

from torchrepro.model.call_cases import findings
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.services import files
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.shared.calls.judgements import Investigation
from torchrepro.shared.messages.stacks import Mode


def check_folder(folder: Path) -> None:
    """It is made only for a finding, but a long run must not end in a failure to write."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"{folder}: cannot hold case files: {error.strerror}") from None


def write(
    folder: Path,
    found: Investigation,
    origin: str,
    *,
    operator: str | None = None,
    values_file: str | None = None,
) -> Path:
    """A file with the very same text is used again. `values_file` is moved beside it."""
    stem = findings.stem(found, operator)
    for number in itertools.count(1):
        name = stem if number == 1 else f"{stem}_{number}"
        path = folder / f"case_{name}.py"
        tensors = path.with_suffix(".tensors.pt")
        saved = tensors.name if values_file else None
        content = findings.render(name, found, origin, operator or found.call.name, saved)
        content = machine.redactor().source(content)
        if not path.exists() and not tensors.exists():
            with contextlib.ExitStack() as unless_whole:
                if values_file:
                    folder.mkdir(parents=True, exist_ok=True)
                    unless_whole.callback(tensors.unlink, missing_ok=True)
                    shutil.move(values_file, tensors)
                files.replace_text(path, content)
                unless_whole.pop_all()
            return path
        if not values_file and path.is_file() and path.read_bytes() == content.encode():
            return path
    raise AssertionError


def run_alone(runner: Runner, path: Path, mode: Mode, timeout: float | None = None) -> Cell:
    """A written case, in a new interpreter."""
    (case,) = runner.cases(path.absolute())
    settings = Settings(timed=False, fresh=True, timeout=timeout)
    return runner.run(Job(case, case.variants[0], mode), settings)
