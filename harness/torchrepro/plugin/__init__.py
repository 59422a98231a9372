"""The pytest plugin. It loads in every project, so the rest is imported only once a case is met."""

from __future__ import annotations

import argparse
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from torchrepro.model.running.run_options import RUN_OPTIONS, RunOption

PAYLOAD = "torchrepro"
"""The attribute that carries a cell on its report, and the key of an xdist worker's plan."""
PASSED_OVER = pytest.StashKey[list[Path]]()
"""The files named `case_*.py` that declare no case, which the summary names."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchrepro", "PyTorch bug reports as cases")
    for name, option in RUN_OPTIONS.items():
        group.addoption(f"--repro-{name}", **option.keywords())
    script = RunOption("run this file as a case, whatever its name; repeats", "FILE", repeats=True)
    group.addoption("--repro-script", **script.keywords())
    # `torchrepro run` passes this to share its fork server, and to get its own exit statuses.
    group.addoption("--repro-cli-session", help=argparse.SUPPRESS)
    # It passes its targets so, since pytest refuses a path with brackets or `::` in it.
    group.addoption("--repro-cli-target", action="append", default=[], help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_make_collect_report(collector: pytest.Collector) -> pytest.CollectReport | None:
    if not isinstance(collector, pytest.Session) or not collector.config.option.repro_cli_target:
        return None
    from torchrepro.plugin.collection import files_of_targets

    return pytest.CollectReport(collector.nodeid, "passed", None, [*files_of_targets(collector)])


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    collectors = yield
    scripts = parent.config.getoption("repro_script")
    if not any(file_path.resolve() == Path(each).resolve() for each in scripts):
        if not (file_path.name.startswith("case_") and file_path.suffix == ".py"):
            return collectors
        from torchrepro.services.case_files import is_case_file

        if not is_case_file(file_path):
            # pytest also looks at the neighbours of a file that was named.
            if not collectors and any(map(parent.session.isinitpath, file_path.parents)):
                parent.config.stash.setdefault(PASSED_OVER, []).append(file_path)
            return collectors
    from torchrepro.plugin.collection import CaseFile

    # This replaces pytest's own collector, which would import the file, and torch with it.
    return [CaseFile.from_parent(parent, path=file_path)]


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        return
    config.pluginmanager.register(_Listener(config))
    if config.getoption("repro_cli_session"):
        hand_out_singly(config)
    if config.getoption("repro_resume"):
        from torchrepro.plugin.reporting import resume_alone

        resume_alone(config)
    if config.getoption("repro_env"):
        from torchrepro.model.errors import UserError
        from torchrepro.plugin.reporting import record_failed_start
        from torchrepro.plugin.suite import interpreter

        try:
            interpreter(config)  # The controller builds it, since a worker's progress is hidden.
        except UserError as error:
            record_failed_start(config, str(error))
            raise pytest.UsageError(str(error)) from None


def hand_out_singly(config: pytest.Config) -> None:
    """In xdist's usual chunks, a few cells can wait behind a long one while workers stand idle."""
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1


class _Listener:
    """Starts the reporter at the first sign of a case, which under xdist comes from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    # A cell must be on disk before the terminal says that it is done.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, PAYLOAD):
            from torchrepro.plugin.reporting import RunReporter

            RunReporter.of(self._config).add(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if plan := getattr(node, "workeroutput", {}).get(PAYLOAD):
            from torchrepro.plugin.reporting import Plan, RunReporter

            RunReporter.of(self._config).expect(Plan.loads(plan))
