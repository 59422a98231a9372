"""Nightly reports on disk: one small file for each job, beside the runs, merged by copying."""

import json
from pathlib import Path

from torchrepro.model import migrations
from torchrepro.model.changes.nights import FORMAT, JobReport
from torchrepro.model.errors import UserError
from torchrepro.services.files import read_text, replace_text
from torchrepro.shared.codec import decode, encode

SUFFIX = ".nightly.json"
_MOST_BYTES = 16 << 20


def path_of(folder: Path, report: JobReport) -> Path:
    return folder / f"{report.id}{SUFFIX}"


def write(folder: Path, report: JobReport) -> None:
    """Replaces the job's earlier report whole, so that a reader never sees half of one."""
    document = {"format": FORMAT, **encode(report)}
    replace_text(path_of(folder, report), json.dumps(document, indent=1) + "\n")


def read(path: Path) -> JobReport:
    try:
        document = json.loads(read_text(path, _MOST_BYTES))
        return decode(JobReport, migrations.readable(document, FORMAT))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot be read as a nightly report: {error}") from None


def reread(folder: Path, report: JobReport) -> JobReport:
    """As its job last wrote it, which may have run on another machine."""
    return read(path_of(folder, report))
