"""`torchrepro compare`: what changed between two runs, or between two stacks that it runs."""

import argparse
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.compare import racing, stacks
from torchrepro.features.dashboard.history import stack_runs
from torchrepro.model.cells.records import Run
from torchrepro.model.errors import UserError
from torchrepro.model.summaries import comparison_report
from torchrepro.model.summaries.comparison import RunComparison, compare
from torchrepro.services import advisory_files, catalog
from torchrepro.services.execution.runner import Settings
from torchrepro.services.execution.selection import Selection
from torchrepro.services.history import archive, store

_OF_A_RUN = (
    "mode",
    "all",
    "no-timing",
    "fresh",
    "seed",
    "data",
    "timeout",
    "max-memory",
    "require-cuda",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "torchrepro compare OLD NEW [options]\n"
        "       torchrepro compare --python OLD --python NEW [CASE...] [options]"
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="OLD NEW | CASE",
        help=f"two runs, each {options.RUN_HELP}, or a stack's name on the dashboard; "
        "or with two stacks to run, the cases",
    )
    options.add_results(parser)
    parser.add_argument(
        "--fail-on-slower",
        action="store_true",
        help="exit 1 for a slowdown too, and 125 for timings that cannot be compared",
    )
    options.add_forms(parser)
    group = parser.add_argument_group("to run two stacks in turn, name the old and then the new")
    options.add_stacks(group)
    options.add_run_options(group, *_OF_A_RUN)
    group.add_argument("-k", metavar="EXPR", help="only cells whose ids match, as in pytest")
    group.add_argument(
        "--patience",
        type=options.positive,
        metavar="S",
        help=f"how long to time a cell whose ratio is in doubt (default: {racing.LONGEST_S:g})",
    )


def main(arguments: argparse.Namespace) -> int:
    comparison = _of_stacks(arguments) if arguments.stacks else _of_runs(arguments)
    if arguments.fail_on_slower:
        comparison = comparison.failing_on_slower()
    if arguments.json:
        options.print_json(comparison_report.for_json(comparison))
    elif arguments.markdown:
        options.print_markdown(comparison_report.for_markdown(comparison))
    else:
        print(comparison_report.for_terminal(comparison))
    return comparison.move.status


def _of_runs(arguments: argparse.Namespace) -> RunComparison:
    if len(arguments.names) != 2:
        raise UserError("name two runs, OLD and NEW, or two stacks with --python or --env")
    for flag in (*(f"--{name}" for name in _OF_A_RUN), "-k", "--patience"):
        if getattr(arguments, flag.lstrip("-").replace("-", "_")):
            raise UserError(f"{flag} goes with two stacks to run, not with two stored runs")
    old, new = (archive.as_published(_find(name, arguments.results)) for name in arguments.names)
    return compare(old, new, advisories=advisory_files.bundled())


def _find(name: str, results: Path) -> Run:
    try:
        return store.find_run(name, results)
    except store.UnknownRunError:
        if found := stack_runs.find(name, results):
            return found
        raise


def _of_stacks(arguments: argparse.Namespace) -> RunComparison:
    if len(arguments.stacks) != 2:
        raise UserError("give --python or --env twice in all: the old stack, and then the new")
    if arguments.no_timing and arguments.fail_on_slower:
        raise UserError("--fail-on-slower needs timings, so it cannot go with --no-timing")
    request = stacks.CompareRequest(
        arguments.stacks,
        Selection(catalog.resolve(arguments.names), arguments.mode, arguments.k, arguments.all),
        arguments.results,
        Settings.of_options(arguments),
        arguments.require_cuda,
        arguments.patience or racing.LONGEST_S,
    )
    return stacks.compare_in_turn(request, options.say)
