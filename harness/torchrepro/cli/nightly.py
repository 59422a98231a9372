"""`torchrepro nightly`: the suite on every listed environment, then the dashboard."""

import argparse
import re
from pathlib import Path

from torchrepro.cli import dashboard, options
from torchrepro.features.dashboard.publishing import output
from torchrepro.features.fuzz.plans import new_seed
from torchrepro.features.nightly import job, plans, slurm, summary
from torchrepro.model.cells import modes
from torchrepro.model.changes import nights
from torchrepro.model.errors import Exit, UserError
from torchrepro.model.running import run_options
from torchrepro.services import catalog
from torchrepro.services.execution.runner import Settings
from torchrepro.services.history import store

_PASSED_ON = ("mode", "expectations", "timeout", "all", "no-timing", "fresh", "isolate", "share")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_cases(parser)
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME",
        help="an environment, by name or file; repeats (default: each in ./environments, or else "
        "this interpreter)",
    )
    options.add_results(parser)
    add("--reruns", type=_count, default=3, metavar="N", help="of a new failure (default: 3)")
    add("--bisects", type=_count, default=3, metavar="N", help="cases for each job (default: 3)")
    add("--fuzz", type=options.positive, metavar="S", help="also fuzz each job for S seconds")
    add("--fuzz-op", action="append", default=[], metavar="NAME", help="only this one; repeats")
    dashboard.add_site(parser)

    group = parser.add_argument_group("as in torchrepro run")
    add = group.add_argument
    add("-k", metavar="EXPR", help="only cells whose ids match")
    add("-m", metavar="EXPR", help="only cells with these markers")
    options.add_workers(group)
    options.add_run_options(group, *_PASSED_ON, "data", "require-cuda")

    add = parser.add_argument_group("on a cluster").add_argument
    add("--slurm", action="store_true", help="submit a job for each environment and GPU type")
    add("--gpu", action="append", default=[], metavar="TYPE", help="a GRES type, or any; repeats")
    add(
        "--sbatch",
        action="append",
        default=[],
        type=_sbatch_option,
        metavar="KEY=VALUE",
        help="an option for sbatch, such as partition=ci or time=90; repeats",
    )
    add(
        "--wait",
        type=options.positive,
        default=slurm.Cluster.wait_hours,
        metavar="HOURS",
        help="cancel the jobs that are unfinished by then (default: 20)",
    )


def main(arguments: argparse.Namespace) -> int:
    _check(arguments)
    environments, plan = plans.listed(arguments.env), _plan(arguments)
    store.ensure_writable(plan.results)
    with output.claimed(arguments.out):
        output.check(arguments.out)
    job.stop_on_sigterm()
    with job.one_at_a_time(plan, options.say):
        if arguments.slurm:
            gpus = tuple(dict.fromkeys(arguments.gpu))
            cluster = slurm.Cluster(gpus, dict(arguments.sbatch), arguments.wait)
            reports = slurm.run(plan, environments, cluster, options.say)
        else:
            reports = job.run_here(plan, environments, options.say)
    print(*summary.lines(reports), "", sep="\n", flush=True)
    status = nights.exit_status(reports)
    try:
        dashboard.publish(arguments, [arguments.results], arguments.cases)
    except UserError as error:
        if status is not Exit.FAILED:
            raise
        options.say(f"torchrepro: {error}")  # That something broke matters more.
    return status


def _check(arguments: argparse.Namespace) -> None:
    """What would fail in every job is said once, before anything is built."""
    modes.select(arguments.mode)
    catalog.resolve(arguments.cases)
    catalog.expectations_in(Path())
    for path in arguments.expectations:
        catalog.read_expectations(Path(path))
    if arguments.fuzz_op and not arguments.fuzz:
        raise UserError("--fuzz-op goes with --fuzz")
    if arguments.slurm:
        slurm.whole_minutes(dict(arguments.sbatch).get("time", "0"))
        slurm.require()
    elif arguments.gpu or arguments.sbatch:
        raise UserError("--gpu and --sbatch go with --slurm")


def _plan(arguments: argparse.Namespace) -> plans.NightPlan:
    settings = Settings.of_options(arguments)
    passed = [*options.typed(arguments, *_PASSED_ON), *run_options.words("--data", settings.data)]
    return plans.NightPlan(
        arguments.results.absolute(),
        tuple(arguments.cases),
        tuple(passed),
        settings,
        arguments.require_cuda,
        arguments.reruns,
        arguments.bisects,
        _fuzz_budget(arguments) if arguments.fuzz else None,
    )


def _fuzz_budget(arguments: argparse.Namespace) -> plans.FuzzBudget:
    workers = int(arguments.n) if (arguments.n or "").isdecimal() else None
    chosen = tuple(arguments.mode), tuple(arguments.fuzz_op)
    return plans.FuzzBudget(arguments.fuzz, new_seed(), *chosen, workers)


def _count(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number")
    return int(word)


def _sbatch_option(word: str) -> tuple[str, str | bool]:
    if not (found := re.fullmatch(r"-*([a-z][a-z-]*)(?:=(.+))?", word)):
        raise argparse.ArgumentTypeError(f"{word!r} is not KEY=VALUE, such as partition=ci")
    return found[1], found[2] or True
