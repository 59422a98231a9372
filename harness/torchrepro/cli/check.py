"""`torchrepro check`: is this stack right for my own program?"""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.check import accepting, answers, checking, gate_answers, report
from torchrepro.model.errors import UserError
from torchrepro.model.programs.commands import FORMS, split
from torchrepro.services import call_files, commands, stack_names
from torchrepro.services.stack_names import StackName


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "torchrepro check [--python P | --env E]... [options] -- COMMAND..."
    add = parser.add_argument
    options.add_stacks(parser.add_argument_group("the stack, or the old one and then the new"))
    add("--steps", type=options.count, metavar="N", help="stop the program after this many steps")
    add("--every-call", action="store_true", help="check every call of every step; slow")
    add("--save-tensors", action="store_true", help="save the values that a fault needs")
    add("--expectations", type=Path, metavar="FILE", help="findings and gaps that do not count")
    add("--accept", action="store_true", help="add this run's findings and gaps to that file")
    options.add_findings_folder(parser)
    options.add_forms(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=FORMS)


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    own, command = split(words)
    arguments = parser.parse_args(own)
    if command is not None:
        arguments.command += ["--", *command] if arguments.command else command
    return arguments


def main(arguments: argparse.Namespace) -> int:
    command = commands.read(arguments.command)
    names = arguments.stacks or [StackName()]
    if names[2:]:
        raise UserError("name one stack, or two: the old one and then the new")
    call_files.check_folder(arguments.out)
    known = accepting.Expectations(arguments.expectations, accepts=arguments.accept)
    interpreters = [stack_names.interpreter(each, options.say) for each in names]
    request = checking.CheckRequest(
        arguments.out,
        arguments.steps,
        arguments.every_call,
        arguments.save_tensors,
        keeps_stdout=arguments.json or arguments.markdown,
    )
    words = options.stack_words(
        argparse.Namespace(python=names[-1].python, env=names[-1].environment)
    )
    if interpreters[1:]:
        gate = checking.on_two_stacks(
            interpreters[0], interpreters[1], command, request, options.say
        )
        gate = known.weigh_gate(gate)
        status, data, answer = (
            gate.status,
            gate_answers.for_json(gate),
            gate_answers.of_gate(gate, words),
        )
    else:
        found = known.weigh(checking.on_one_stack(interpreters[0], command, request))
        status, data, answer = found.status, report.for_json(found), answers.of_check(found, words)
    if arguments.json:
        options.print_json(data)
    else:
        print(report.for_markdown(answer) if arguments.markdown else report.for_terminal(answer))
    return status
