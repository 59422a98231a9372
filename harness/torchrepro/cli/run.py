"""`torchrepro run`: pytest with this plugin alone, from anywhere."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from torchrepro.cli import options
from torchrepro.model.cells import modes
from torchrepro.model.errors import Exit
from torchrepro.model.running import run_options
from torchrepro.model.running.run_options import RUN_OPTIONS
from torchrepro.services import catalog, locks
from torchrepro.services.catalog import Target
from torchrepro.services.execution import selection
from torchrepro.services.execution.runner import Runner
from torchrepro.services.history import store
from torchrepro.services.history.attempts import Attempt


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_cases(parser)
    options.add_stack(parser)
    options.add_results(parser)
    added = ("python", "env", "results")
    options.add_run_options(parser, *(name for name in RUN_OPTIONS if name not in added))
    add = parser.add_argument
    options.add_workers(parser)
    add("-k", metavar="EXPR", help="only cells whose ids match, as in pytest")
    add("-m", metavar="EXPR", help="only cells with these markers, as in pytest")
    add("-x", action="store_true", help="stop at the first failure")
    add("-v", action="store_true", help="a line for each cell, and the full table")
    add("--junitxml", metavar="FILE", help="also write a JUnit report")
    add("--benchmark-json", metavar="FILE", help="also write pytest-benchmark's JSON")


def main(arguments: argparse.Namespace) -> int:
    with Attempt(arguments.results, arguments.env, arguments.python).starting():
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    modes.select(arguments.mode)
    targets = catalog.resolve(arguments.cases)
    store.ensure_writable(arguments.results)
    locks.ensure_writable()
    with Runner(options.interpreter(arguments)) as runner:
        runner.stack  # noqa: B018 - a missing torch is said before pytest starts
        for target in targets:
            selection.check_selector(target, runner)
        return _pytest(_command(arguments, targets, runner.session))


def _command(arguments: argparse.Namespace, targets: list[Target], session: str) -> list[str]:
    folders = [each.path if each.path.is_dir() else each.path.parent for each in targets]
    inside = all(each.is_relative_to(Path.cwd()) for each in folders)
    root = Path.cwd() if inside else os.path.commonpath([each.parent for each in folders])
    # The user's own pytest settings, plugins, conftests and tests have no part in this run.
    words = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}", "--noconftest"]
    for plugin in ("torchrepro.plugin", "xdist.plugin", "no:cacheprovider", "no:python"):
        words += ["-p", plugin]
    words += ["-v" if arguments.v else "-q", "--no-header", "-rN", f"--repro-cli-session={session}"]
    if arguments.benchmark_json:
        words += ["-p", "pytest_benchmark.plugin", f"--benchmark-json={arguments.benchmark_json}"]
    words += options.typed(arguments, *RUN_OPTIONS, prefix="--repro-")
    words += run_options.words("--junitxml", arguments.junitxml)
    words += ["-x"] if arguments.x else []
    # Without a path, pytest would parse the working folder's own as one.
    return [*words, *(f"--repro-cli-target={each.dumps()}" for each in targets), "."]


def _pytest(command: list[str]) -> int:
    import pytest

    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    ended = []

    class SessionEnd:
        def pytest_sessionfinish(self, session: pytest.Session) -> None:
            ended.append(session)

    status = pytest.main(command, [SessionEnd()])
    # The run's reporter sets the status of any run that got as far as a case.
    if ended and isinstance(ended[0].exitstatus, Exit):
        return status
    early: dict[int, Exit] = {
        pytest.ExitCode.USAGE_ERROR: Exit.USAGE,
        pytest.ExitCode.INTERRUPTED: Exit.INTERRUPTED,
    }
    return early.get(status, Exit.UNKNOWN)
