"""`torchrepro fuzz`: look for faults that nobody has reported."""

import argparse
import signal
import sys
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.fuzz import campaign, plans, report
from torchrepro.model.cells import modes
from torchrepro.model.errors import UserError
from torchrepro.services import call_files
from torchrepro.services.execution.runner import Runner

_LINE_EVERY_S = 15
_MOST_WORKERS = 256


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds",
        type=options.positive,
        default=plans.DEFAULT_SECONDS,
        metavar="S",
        help="start no new calls after this long (default: %(default)g)",
    )
    add("--calls", type=options.count, metavar="N", help="or after this many calls")
    add("--op", action="append", default=[], metavar="NAME", help="only this operator; repeats")
    add("--like", type=Path, metavar="CASE_FILE", help="vary a captured model or a kernel")
    options.add_run_options(parser, "mode")
    options.add_stack(parser)
    add("--seed", type=int, metavar="N", help="it decides the calls (default: a new one)")
    add("-n", type=_workers, metavar="N", help="how many workers (default: one for each core)")
    add("--huge", action="store_true", help="also try 2^31 elements; needs about 20 GiB")
    options.add_findings_folder(parser)
    add("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    modes.select(arguments.mode)
    if arguments.like and not arguments.like.is_file():
        raise UserError(f"{arguments.like}: no such case file")
    call_files.check_folder(arguments.out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Runner(options.interpreter(arguments)) as runner:
        chosen = plans.usable_modes(runner.machine, arguments.mode)
        plan = plans.FuzzPlan(
            arguments.out,
            plans.new_seed() if arguments.seed is None else arguments.seed,
            chosen,
            seconds=arguments.seconds,
            calls=arguments.calls,
            operators=tuple(part.strip() for each in arguments.op for part in each.split(",")),
            like=arguments.like and arguments.like.absolute(),
            workers=plans.workers(runner.machine, chosen, arguments.n),
            huge=arguments.huge,
        )
        progress = _Progress(plan)
        progress.say(f"fuzzing torch {runner.stack.torch} with --seed {plan.seed}")
        try:
            tally = campaign.run(runner, plan, progress.say, progress.show)
        finally:
            progress.clear()
        if arguments.json:
            options.print_json(report.for_json(tally, plan, runner.stack))
        else:
            print(report.for_terminal(tally, plan, runner.stack, options.stack_words(arguments)))
    return tally.status


class _Progress:
    """One line that changes in a terminal, and a new line now and then in a log."""

    def __init__(self, plan: plans.FuzzPlan) -> None:
        self._plan = plan
        self._lines = 0

    def show(self, tally: plans.FuzzTally) -> None:
        line = report.progress(tally, self._plan)
        if sys.stderr.isatty():
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        elif tally.seconds // _LINE_EVERY_S > self._lines:
            self._lines = int(tally.seconds // _LINE_EVERY_S)
            options.say(line)

    def say(self, line: str) -> None:
        self.clear()
        options.say(line)

    def clear(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _workers(word: str) -> int | None:
    if word != "auto" and options.count(word) > _MOST_WORKERS:
        raise argparse.ArgumentTypeError(f"{word} is over the limit of {_MOST_WORKERS}")
    return None if word == "auto" else int(word)
