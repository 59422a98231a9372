"""`torchrepro check`: is this stack right for my own program?"""

import argparse
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.check import accepting, answers, checking, gate_answers, gating, report
from torchrepro.features.check.programs import Program
from torchrepro.model.errors import UserError
from torchrepro.model.programs.commands import FORMS, split
from torchrepro.services import call_files, stack_names
from torchrepro.services.execution import machine
from torchrepro.services.programs import commands
from torchrepro.services.stack_names import StackName


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "torchrepro check [--python P | --env E]... [options] -- COMMAND..."
    add = parser.add_argument
    options.add_stacks(parser.add_argument_group("the stack, or the old one and then the new"))
    options.add_packages(parser)
    options.add_copy_folder(parser)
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
    if arguments.copy_folder and not names[1:]:
        raise UserError("--copy-folder goes with two stacks; on one, the program runs where it is")
    call_files.check_folder(arguments.out)
    known = accepting.Expectations(arguments.expectations, accepts=arguments.accept)
    programs = [
        Program(stack_names.interpreter(each, options.say, arguments.packages), command)
        for each in names
    ]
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
    if programs[1:]:
        old, new = programs
        gate = gating.run(old, new, request, options.say, copies_folder=arguments.copy_folder)
        gate = known.weigh_gate(gate)
        status, data = gate.status, gate_answers.for_json(gate)
        answer = gate_answers.of_gate(gate, words)
    else:
        found = known.weigh(checking.on_one_stack(programs[0], request))
        words = [f"--python={found.other_python}"] if found.other_python else words
        status, data, answer = found.status, report.for_json(found), answers.of_check(found, words)
    if arguments.json:
        options.print_json(data)
    else:
        lay_out = report.for_markdown if arguments.markdown else report.for_terminal
        print(lay_out(machine.redactor().answer(answer)))  # A line is cut only once it is safe.
    return status
