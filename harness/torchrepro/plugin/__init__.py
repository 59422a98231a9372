"""The pytest plugin. It loads in every project, so the rest is imported only once a case is met."""

from __future__ import annotations

import argparse
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

PAYLOAD = "torchrepro"
"""The attribute that carries a cell on its report, and the key of a worker's last word."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchrepro", "PyTorch bug reports as cases")

    def add(name: str, text: str, **how: Any) -> None:
        group.addoption(f"--repro-{name}", help=text, **how)

    def switch(name: str, text: str) -> None:
        add(name, text, action="store_true")

    def several(name: str, text: str, metavar: str) -> None:
        add(name, text, action="append", default=[], metavar=metavar)

    several("mode", "A mode, or cpu or cuda for that device's default modes. Repeats.", "MODE")
    add("python", "The interpreter to test. It needs only torch.", metavar="PATH")
    add("env", "The environment to test, by name or file. Built on demand.", metavar="NAME")
    add("results", "Where the run is recorded (default: results/ in the rootdir).", metavar="DIR")
    several("expectations", "More known failures. Repeats.", "FILE")
    add("timeout", "The limit for a cell's set-up, and for its step.", type=float, metavar="S")
    add("max-memory", "The most host memory that a cell may hold.", type=float, metavar="GIB")
    add("seed", "The seed of every input (default: 0).", type=int, default=0, metavar="N")
    add("data", "A folder of real data, for cases that can read it.", metavar="DIR")
    several("script", "Run this file as a case, whatever its name. Repeats.", "FILE")
    switch("all", "Also run heavy cells, and those that can fault the GPU.")
    switch("no-timing", "Check values only.")
    switch("fresh", "Run each cell in a new interpreter.")
    switch("require-cuda", "Stop if there is no usable GPU.")
    # How `torchrepro run` joins its own server, and gets its own exit statuses.
    add("cli-session", argparse.SUPPRESS)


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    collectors = yield
    named = file_path.name.startswith("case_") and file_path.suffix == ".py"
    scripts = parent.config.getoption("repro_script")
    if not named and not scripts:
        return collectors
    from torchrepro.services.catalog import is_case_file

    if not any(file_path.resolve() == Path(each).resolve() for each in scripts) and not (
        named and is_case_file(file_path)
    ):
        return collectors
    from torchrepro.plugin.collection import CaseFile

    # In place of pytest's own collector, which would import the file, and torch with it.
    return [CaseFile.from_parent(parent, path=file_path)]


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        return
    config.pluginmanager.register(_Listener(config))
    if config.getoption("repro_env"):
        from torchrepro.model.errors import UserError
        from torchrepro.plugin.suite import interpreter

        try:
            interpreter(config)  # Built here, where its progress shows, and not in each worker.
        except UserError as error:
            raise pytest.UsageError(str(error)) from None


class _Listener:
    """Starts the reporter at the first sign of a case, which under xdist comes from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)  # On disk before the terminal says that it is done.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, PAYLOAD):
            from torchrepro.plugin.reporting import RunReporter

            RunReporter.of(self._config).add(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if plan := getattr(node, "workeroutput", {}).get(PAYLOAD):
            from torchrepro.plugin.reporting import Plan, RunReporter

            RunReporter.of(self._config).expect(Plan.loads(plan))
