"""Results folders for the dashboard's tests, written by the real writers."""

import dataclasses
import itertools
import json
from datetime import datetime, timedelta, timezone

from support import STACK, cell
from torchrepro.features.dashboard import site
from torchrepro.model.cells.records import Expected, Header
from torchrepro.model.changes.nights import JobReport, JobStatus
from torchrepro.services.history import nights, store
from torchrepro.shared.messages.progress import Timing

CPU = dataclasses.replace(STACK, gpu=None, cudnn=None)
MODES = ("cpu-native", "cpu-onednn")


def both(case="conv", outcome="pass", **rest):
    return [cell(case, mode=mode, outcome=outcome, **rest) for mode in MODES]


def failing(case="conv", signature="RuntimeError: boom", known=False, **rest):
    expected = Expected.KNOWN if known else None
    return both(case, "error", signature=signature, message=signature, expected=expected, **rest)


def timed(seconds, case="conv", disturbed=False, **rest):
    samples = tuple(seconds * each for each in (0.97, 0.99, 1, 1.01, 1.03))
    return both(case, timing=Timing(seconds, samples_s=samples, disturbed=disturbed), **rest)


class Results:
    """Each run or report is a day after the one before, unless `hours_apart` says otherwise."""

    def __init__(self, folder, days_ago=60, hours_apart=24):
        self.folder, self.out = folder / "results", folder / "site"
        self.folder.mkdir()
        start = datetime.now(timezone.utc) - timedelta(days=days_ago)
        self._days = (
            (f"run-{n}", (start + timedelta(hours=n * hours_apart)).isoformat())
            for n in itertools.count()
        )

    def run(self, *groups, env="main", finished=True, report=None, stack=CPU, judge=1, **parts):
        name, started = next(self._days)
        header = Header(name, started, dataclasses.replace(stack, **parts), env, judge=judge)
        writer = store.RunWriter(self.folder, header)
        for each in itertools.chain(*groups):
            writer.add(each)
        if finished:
            writer.end()
        if report is not None:
            facts = {"status": JobStatus.DONE, **report}
            nights.write(self.folder, JobReport(name, started, env, "here", run=name, **facts))
        return writer.path

    def job(self, status, env="main", place="here", message=None):
        nights.write(self.folder, JobReport(*next(self._days), env, place, status, message))

    def build(self, **how):
        return site.build([self.folder], self.out, **how)

    def data(self, name):
        return json.loads((self.out / f"data/{name}.json").read_text())[name]

    def files(self):
        paths = (path for path in self.out.rglob("*") if path.is_file())
        return {path.relative_to(self.out).as_posix(): path.read_bytes() for path in paths}
