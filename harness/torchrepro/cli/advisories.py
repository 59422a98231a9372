"""`torchrepro advisories`: the known faults of a release. It needs no torch."""

import argparse
import dataclasses
from pathlib import Path

from torchrepro.cli import options
from torchrepro.model.advisories import advice, advice_report, questions, report
from torchrepro.model.advisories.advice import CheckReport
from torchrepro.model.errors import Exit, UserError
from torchrepro.services import advisory_files, catalog, known_calls
from torchrepro.shared.messages.stacks import Stack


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
    add(
        "--moves",
        action="store_true",
        help="with --torch: what each newer release brings and fixes",
    )
    add("--check", type=Path, metavar="FILE", help="advice for a program, from its `check --json`")
    add("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    if arguments.check:
        if arguments.torch or arguments.cudnn or arguments.packages:
            raise UserError("--check takes its versions from its file; leave the others out")
        check = advisory_files.read_check(arguments.check)
        cudnn = check.stack.cudnn if "cuda" in check.devices else None
        return _advise(dataclasses.replace(check.stack, cudnn=cudnn), check, arguments.json)
    advisories = advisory_files.bundled()
    asked = questions.question(advisories, arguments.torch, arguments.cudnn, arguments.packages)
    stacks = [Stack(str(v.torch), cudnn=str(v.cudnn or "") or None) for v in asked.asked if v.torch]
    if arguments.moves:
        if not stacks:
            raise UserError("--moves needs --torch, the release that you are on")
        return _advise(stacks[-1], None, arguments.json)
    answers = questions.answers(advisories, asked)
    if arguments.json:
        options.print_json(report.for_json(answers))
        return Exit.OK
    if stacks:
        sentence = advice.advise(advisory_files.moves(), stacks[-1]).sentence
        print(sentence, "--moves says why, and --check FILE advises one program.\n", sep="\n")
    unseen = len(catalog.bundled().keys() - advisories.by_case.keys())
    print(report.for_terminal(answers, asked, unseen))
    return Exit.OK


def _advise(stack: Stack, check: CheckReport | None, as_json: bool) -> int:
    given = advice.advise(advisory_files.moves().knowing(known_calls.index()), stack, check)
    said = advice_report.for_json(given, check.findings if check else (), advisory_files.bundled())
    if as_json:
        options.print_json(said)
    else:
        print(advice_report.for_terminal(said))
    return Exit.OK
