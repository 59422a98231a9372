"""`torchrepro export`: a failing case as a standalone script and a bug report."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from torchrepro.cli import options
from torchrepro.features.export import writing
from torchrepro.features.shrink import search
from torchrepro.model import text
from torchrepro.model.cells import modes, signatures
from torchrepro.model.errors import Exit
from torchrepro.services.execution import first_failure
from torchrepro.services.execution.runner import Runner, Settings


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_failing_case(parser)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="the script (default: repro_CASE.py); the report goes beside it",
    )
    add(
        "--set",
        type=_arguments,
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="change the case's arguments; values are JSON",
    )
    add("--shrink", action="store_true", help="export the smallest form that fails")
    add("--full", action="store_true", help="embed the harness's own inputs and verdict")


def main(arguments: argparse.Namespace) -> int:
    chosen = modes.select(arguments.mode)
    if_compiled = modes.select(arguments.mode, compiled=True)
    changes = {name: value for each in arguments.set for name, value in each.items()}
    if arguments.out:
        writing.claim(arguments.out)
    settings = Settings(timed=False, timeout=arguments.timeout)
    with Runner(options.interpreter(arguments), settings) as runner:
        jobs = first_failure.jobs(runner, arguments.case, chosen, changes, if_compiled)
        job, cell = first_failure.first(runner, jobs, options.say)
        out = arguments.out or Path(f"repro_{job.case.name}.py")
        writing.claim(out)
        if arguments.shrink and cell.outcome.failed:
            shrunk = search.shrink(runner, job, cell, search.DEFAULT_SECONDS, options.say)
            job, cell = search.size_for_export(runner, job, cell, shrunk, options.say)
        exported = writing.export(runner, job, cell, out, is_full=arguments.full)
    trial = exported.trial
    if trial is None:
        status, verdict = Exit.UNKNOWN, f"not run: {cell.message}"
    elif not cell.outcome.failed:
        status, verdict = Exit.UNKNOWN, f"not reproduced: the case passes here ({trial.ending})"
    elif trial.reproduced:
        status, verdict = Exit.OK, f"reproduced: {trial.ending}"
    else:
        status, verdict = Exit.FAILED, f"not reproduced: the script ended with {trial.ending}"
    rows = [
        ["script", f"{out}, {text.counted(exported.lines, 'line')}"],
        ["report", str(out.with_suffix(".md"))],
        *(["tensors", f"{each}, which the script loads"] for each in exported.tensors),
    ]
    title = f"{cell.label}  {signatures.headline(cell.outcome.value, cell.signature)}"
    lines = [title, *text.table(rows, "  "), verdict.split("\n")[0]]
    print(text.printable("\n".join(lines)))
    return status


def _arguments(words: str) -> dict[str, Any]:
    found = {}
    for each in re.split(r",(?=\w+=)", words):
        name, _, value = each.partition("=")
        try:
            found[name] = json.loads(value, parse_constant=int)
        except (ValueError, RecursionError):
            raise argparse.ArgumentTypeError(
                f"{each!r} is not NAME=VALUE with a JSON value"
            ) from None
    return found
