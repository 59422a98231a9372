"""`torchrepro compare`: what changed between two runs."""

from __future__ import annotations

import argparse
import json

from torchrepro.cli import options
from torchrepro.model import comparison_report
from torchrepro.model.comparison import compare
from torchrepro.services.history import store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=options.RUN_HELP)
    parser.add_argument("new", metavar="NEW", help="the run to judge, named likewise")
    options.add_results(parser)
    parser.add_argument(
        "--fail-on-slower",
        action="store_true",
        help="exit 1 for a slowdown too, and 125 for timings that cannot be compared",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")


def main(arguments: argparse.Namespace) -> int:
    old, new = (store.find_run(name, arguments.results) for name in (arguments.old, arguments.new))
    comparison = compare(old, new)
    if arguments.json:
        print(json.dumps(comparison_report.for_json(comparison), indent=2))
    elif arguments.markdown:
        print(comparison_report.for_markdown(comparison, slower_fails=arguments.fail_on_slower))
    else:
        print(comparison_report.for_terminal(comparison, slower_fails=arguments.fail_on_slower))
    return comparison.status(slower_fails=arguments.fail_on_slower)
