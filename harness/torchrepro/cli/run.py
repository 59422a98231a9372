"""`torchrepro run`: pytest with this plugin alone, from anywhere."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from torchrepro.cli import options
from torchrepro.model import modes
from torchrepro.model.cell_ids import CellId
from torchrepro.model.errors import Exit, UserError
from torchrepro.services import catalog
from torchrepro.services.catalog import Target
from torchrepro.services.execution.runner import CaseFileError, Runner
from torchrepro.services.history import store
from torchrepro.suggestions import unknown

_VALUES = ("python", "env", "results", "timeout", "max_memory", "seed", "data")
_SWITCHES = ("all", "no_timing", "fresh", "require_cuda")
_PYTEST_VALUES = ("junitxml", "benchmark_json")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"{options.CASE_HELP} (default: all bundled)")
    options.add_modes(parser)
    options.add_stack(parser)
    options.add_results(parser)
    add(
        "--expectations",
        action="append",
        default=[],
        metavar="FILE",
        help="more known failures; repeats",
    )
    add(
        "--timeout",
        type=options.positive,
        metavar="S",
        help="the limit for a cell's set-up, and for its step",
    )
    add(
        "--max-memory",
        type=options.positive,
        metavar="GIB",
        help="the most host memory that a cell may hold",
    )
    add("--seed", type=int, metavar="N", help="the seed of every input (default: 0)")
    add("--data", metavar="DIR", help="a folder of real data, for cases that can read it")
    add("--all", action="store_true", help="also run heavy cells, and those that can fault the GPU")
    add("--no-timing", action="store_true", help="check values only")
    add("--fresh", action="store_true", help="run each cell in a new interpreter")
    add("--require-cuda", action="store_true", help="stop if there is no usable GPU")
    add("-n", type=_workers, metavar="N", help="how many cells run at once, or auto (default: 1)")
    add("-k", metavar="EXPR", help="only cells whose ids match, as in pytest")
    add("-m", metavar="EXPR", help="only cells with these markers, as in pytest")
    add("-x", action="store_true", help="stop at the first failure")
    add("-v", action="store_true", help="a line for each cell")
    add("--junitxml", metavar="FILE", help="also write a JUnit report")
    add("--benchmark-json", metavar="FILE", help="also write pytest-benchmark's JSON")


def main(arguments: argparse.Namespace) -> int:
    modes.select(arguments.mode)
    targets = catalog.resolve(arguments.cases)
    store.ensure_writable(arguments.results)
    with Runner(options.interpreter(arguments)) as runner:
        runner.stack  # noqa: B018 - a missing torch is said before pytest starts
        for target in targets:
            _check_selector(runner, target)
        return _pytest(_command(arguments, targets, runner.session))


def _workers(word: str) -> str:
    if word not in ("auto", "logical") and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is neither a whole number nor auto")
    return word


def _check_selector(runner: Runner, target: Target) -> None:
    if target.selector is None:
        return
    try:
        cases = runner.cases(target.path)
    except CaseFileError:
        return  # The run reports it, beside the other cases.
    ids = [case.name for case in cases] + [
        CellId(case.name, variant.name, mode).test_name
        for case in cases
        for variant in case.variants
        for mode in modes.MODES
    ]
    if str(target.selector) not in ids:
        raise UserError(f"{target.path.name}: {unknown('cell', str(target.selector), ids)}")


def _command(arguments: argparse.Namespace, targets: list[Target], session: str) -> list[str]:
    given = vars(arguments)
    folders = [each.path if each.path.is_dir() else each.path.parent for each in targets]
    inside = all(each.is_relative_to(Path.cwd()) for each in folders)
    root = Path.cwd() if inside else os.path.commonpath([each.parent for each in folders])
    # The user's own pytest settings, plugins, conftests and tests have no part in this run.
    words = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}", "--noconftest"]
    for plugin in ("torchrepro.plugin", "xdist.plugin", "no:cacheprovider", "no:python"):
        words += ["-p", plugin]
    words += ["-v" if arguments.v else "-q", "--no-header", "-rN", f"--repro-cli-session={session}"]
    words += ["--maxschedchunk=1"]  # No cells wait behind a long one while workers stand idle.
    if arguments.benchmark_json:
        words += ["-p", "pytest_benchmark.plugin"]
    words += [f"--repro-mode={name}" for name in arguments.mode]
    words += [f"--repro-expectations={path}" for path in arguments.expectations]
    for prefix, names in (("--repro-", _VALUES), ("--", _PYTEST_VALUES)):
        words += [
            f"{prefix}{n.replace('_', '-')}={given[n]}" for n in names if given[n] is not None
        ]
    words += [f"--repro-{name.replace('_', '-')}" for name in _SWITCHES if given[name]]
    words += [f"-{name}={given[name]}" for name in "nkm" if given[name]]
    words += ["-x"] if arguments.x else []
    words += [f"--repro-script={each.path}" for each in targets if each.path.is_file()]
    return words + [f"{t.path}::{t.selector}" if t.selector else str(t.path) for t in targets]


def _pytest(command: list[str]) -> int:
    import pytest

    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    ended = []

    class Watcher:
        def pytest_sessionfinish(self, session: pytest.Session) -> None:
            ended.append(session)

    status = pytest.main(command, [Watcher()])
    # The run's reporter sets the status of any run that got as far as a case.
    if ended and isinstance(ended[0].exitstatus, Exit):
        return status
    early: dict[int, Exit] = {
        pytest.ExitCode.USAGE_ERROR: Exit.USAGE,
        pytest.ExitCode.INTERRUPTED: Exit.INTERRUPTED,
    }
    return early.get(status, Exit.UNKNOWN)
