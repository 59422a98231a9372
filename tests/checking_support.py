"""Checking a block in this process, without the new interpreters that look into its findings."""

import contextlib
import os

from torchrepro.features.check import checking, report
from torchrepro.model.programs import checks, watched_runs
from torchrepro.services.programs import watching
from torchrepro.worker.process import block


class Answer(dict):
    checked = None


@contextlib.contextmanager
def first_look(**options):
    """The result is filled with the JSON answer as the block ends."""
    settings, answer = checking.CheckRequest(None, **options).settings, Answer()
    with watching.scratch_folder() as folder:
        with block.watched(str(folder), settings, watching.prepare(folder, settings, os.environ)):
            yield answer
        processes = watching.read(folder, checking.ENTRIES)
    answer.checked = checks.gather("", processes, watched_runs.ending(processes, 0))
    answer.update(report.for_json(answer.checked))


def reasons(answer):
    return {each["operator"]: each["why"] for each in answer["coverage"]["unchecked"]}
