"""`torchrepro check`: is this stack right for my own program?"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.check import (
    accepting,
    against,
    against_answers,
    answers,
    checking,
    gate_answers,
    gating,
    report,
)
from torchrepro.features.check.programs import Program, alike
from torchrepro.model.errors import UserError
from torchrepro.model.programs.commands import FORMS, of_string
from torchrepro.services import call_files, stack_names
from torchrepro.services.execution import machine
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import commands
from torchrepro.services.stack_names import StackName


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "torchrepro check [--python P | --env E]... [options] -- COMMAND..."
    add = parser.add_argument
    options.add_stacks(parser.add_argument_group("the stack, or the old one and then the new"))
    options.add_packages(parser)
    options.add_copy_folder(parser)
    add("--against", metavar="COMMAND", help="a run that you trust, as one quoted string")
    add("--steps", type=options.count, metavar="N", help="stop the program after this many steps")
    add("--every-call", action="store_true", help="check every call of every step; slow")
    add("--save-tensors", action="store_true", help="save the values that a fault needs")
    add("--expectations", type=Path, metavar="FILE", help="findings and gaps that do not count")
    add("--accept", action="store_true", help="add this run's findings and gaps to that file")
    options.add_findings_folder(parser)
    options.add_forms(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=FORMS)


parse = options.parse_with_command


def main(arguments: argparse.Namespace) -> int:
    command = commands.read(arguments.command)
    names = arguments.stacks or [StackName()]
    if names[2:]:
        raise UserError("name one stack, or two: the old one and then the new")
    if arguments.copy_folder and not names[1:] and arguments.against is None:
        raise UserError("--copy-folder goes with two stacks or --against; one run stays in place")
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
    words = names[-1].words
    if arguments.against is not None:
        programs = [_trusted(programs[0], arguments), _with_its_python(programs[-1], arguments)]
    if programs[1:]:
        with alike(*programs, copies_folder=arguments.copy_folder) as (old, new):
            held = arguments.against and against.hold(old, new, arguments.steps, options.say)
            if held and not held.is_only_of_calls:
                found = known.weigh(against_answers.as_check(held, str(command)))
                status = held.status(has_gaps=bool(found.coverage.gaps))
                data = against_answers.for_json(held, found, arguments.against)
                answer = against_answers.of_held(held, found, arguments.against)
            else:
                gate = known.weigh_gate(gating.run(old, new, request, options.say))
                status, data = gate.status, gate_answers.for_json(gate)
                answer = gate_answers.of_gate(gate, words)
    else:
        found = known.weigh(checking.on_one_stack(programs[0], request))
        words = StackName(found.other_python).words if found.other_python else words
        status, data, answer = found.status, report.for_json(found), answers.of_check(found, words)
    if arguments.json:
        options.print_json(data)
    else:
        lay_out = report.for_markdown if arguments.markdown else report.for_terminal
        print(lay_out(machine.redactor().answer(answer)))  # A line is cut only once it is safe.
    return status


def _trusted(first: Program, arguments: argparse.Namespace) -> Program:
    try:
        variables, words = of_string(arguments.against)
        trusted = _with_its_python(replace(first, command=commands.read(words)), arguments)
    except UserError as error:
        raise UserError(f"--against: {error}") from None
    if "PYTHONPATH" in variables and (packages := trusted.interpreter.env.get("PYTHONPATH")):
        variables["PYTHONPATH"] += os.pathsep + packages
    return replace(trusted, variables=variables)


def _with_its_python(program: Program, arguments: argparse.Namespace) -> Program:
    """To drop a typed `old/bin/python` would hold one stack against itself."""
    python = program.command.python
    if python is None or Interpreter.named(python).python == program.interpreter.python:
        return program
    if arguments.stacks:
        raise UserError(f"{python}: name a stack in the command or in an option, and not in both")
    own = stack_names.interpreter(StackName(python), options.say, arguments.packages)
    return replace(program, interpreter=own)
