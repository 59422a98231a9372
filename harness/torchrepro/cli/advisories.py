"""`torchrepro advisories`: the known faults of a release. It needs no torch."""

import argparse

from torchrepro.cli import options
from torchrepro.model.advisories import questions, report
from torchrepro.model.errors import Exit
from torchrepro.services import advisory_files, catalog


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--torch", metavar="V", help="only the faults that this torch has, or may have")
    add("--cudnn", metavar="V", help="likewise for cuDNN; alone, only the faults that need cuDNN")
    add(
        "--package",
        dest="packages",
        action="append",
        default=[],
        nargs=2,
        metavar=("NAME", "V"),
        help="likewise for a kernel package, such as liger-kernel; repeated",
    )
    add("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    advisories = advisory_files.bundled()
    asked = questions.question(advisories, arguments.torch, arguments.cudnn, arguments.packages)
    answers = questions.answers(advisories, asked)
    if arguments.json:
        options.print_json(report.for_json(answers))
    else:
        unseen = len(catalog.bundled().keys() - advisories.by_case.keys())
        print(report.for_terminal(answers, asked, unseen))
    return Exit.OK
