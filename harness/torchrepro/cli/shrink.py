"""`torchrepro shrink`: the smallest form of a failing case, and its workarounds."""

import argparse
import dataclasses
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.capture import casefile
from torchrepro.features.shrink import report, search, stages, workarounds
from torchrepro.model.cells import modes
from torchrepro.model.errors import Exit, StackError
from torchrepro.model.running.run_options import words
from torchrepro.services import files
from torchrepro.services.execution import first_failure
from torchrepro.services.execution.runner import Runner, Settings
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.same_failure import same_failure

_STAND_INS = ". If the fault depends on values, capture again with --save-tensors"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_failing_case(parser)
    add = parser.add_argument
    add(
        "--seconds",
        type=options.positive,
        default=search.DEFAULT_SECONDS,
        metavar="S",
        help="end the search after this long (default: %(default)s)",
    )
    add("--fresh", action="store_true", help="use a new interpreter for each run")
    add("--no-ways", action="store_true", help="do not try the ways round")
    add("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    chosen = modes.select(arguments.mode)
    if_compiled = modes.select(arguments.mode, compiled=True)
    settings = Settings(timed=False, fresh=arguments.fresh, timeout=arguments.timeout)
    with Runner(options.interpreter(arguments), settings) as runner:
        jobs = first_failure.jobs(runner, arguments.case, chosen, compiled_modes=if_compiled)
        job, cell = first_failure.first(runner, jobs, options.say)
        if not cell.outcome.ran:
            raise StackError(f"{cell.label} cannot run here: {cell.message}")
        if not cell.outcome.failed:
            stack = runner.stack.brief(job.mode.device)
            source = files.read_source(Path(job.case.path))
            hint = _STAND_INS if source.startswith(casefile.MARK) else ""
            raise StackError(f"{arguments.case} does not fail on {stack}; nothing to shrink{hint}")
        options.say(f"shrinking {cell.label}")
        shrunk = search.shrink(runner, job, cell, arguments.seconds, options.say)
        exported, _ = search.size_for_export(runner, job, cell, shrunk, options.say)
        culprit, tried = None, None
        if job.mode.compiled:
            options.say("looking for the compiler's stage")
            culprit = stages.culprit(runner, job, cell)
        if not arguments.no_ways:
            options.say("trying the ways round")
            if culprit:
                tried = list(stages.attempts(runner, job, culprit))
            else:
                tried = list(workarounds.attempts(runner, job))
            if cell.outcome is Outcome.WRONG:
                timed = runner.run(job, dataclasses.replace(settings, timed=True))
                if same_failure(cell, timed):
                    cell = dataclasses.replace(cell, timing=timed.timing)
    kept = [*options.stack_words(arguments), *words("--timeout", arguments.timeout)]
    export = report.export_command(exported, arguments.case, kept)
    answer = report.ShrinkAnswer(cell, shrunk, tried, export, culprit)
    if arguments.json:
        options.print_json(report.for_json(answer))
    else:
        print(report.for_terminal(answer))
    return Exit.OK
