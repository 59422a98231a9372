"""A job's fuzzing, and which of its findings no earlier night had."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from torchrepro.features.fuzz import campaign, plans
from torchrepro.features.nightly.plans import FuzzBudget, NightPlan
from torchrepro.model.changes.nights import (
    FuzzFinding,
    Fuzzing,
    JobReport,
    JobStatus,
    NightlyFinding,
)
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import Runner
from torchrepro.services.history import archive, nights


def perform(
    plan: NightPlan, budget: FuzzBudget, report: JobReport, runner: Runner, say: Progress
) -> JobReport:
    """The stored report gets each finding at once, so that a job that is killed keeps them."""
    earlier = _earlier_causes(plan, report)
    clean = machine.redactor([plan.results]).text
    so_far = Fuzzing(budget.seed, 0.0)

    def store(tally: plans.FuzzTally, *, always: bool = False) -> None:
        nonlocal so_far
        if always or len(tally.findings) > len(so_far.findings):
            found = tuple(_for_the_report(each, earlier) for each in tally.findings)
            counts = tally.calls, len(tally.operators)
            so_far = Fuzzing(budget.seed, round(tally.seconds, 1), *counts, found)
            nights.write(plan.results, replace(report, fuzz=so_far))

    store(plans.FuzzTally(), always=True)
    say(f"fuzzing for {budget.seconds:g} s with --seed {budget.seed}")
    try:
        modes = plans.usable_modes(runner.machine, budget.modes)
        asked = plans.FuzzPlan(
            plan.results / "fuzz" / report.id,
            budget.seed,
            modes,
            seconds=budget.seconds,
            operators=budget.operators,
            workers=plans.workers(runner.machine, modes, budget.workers),
        )
        tally = campaign.run(runner, asked, say, store)
    except UserError as error:
        return replace(report, fuzz=replace(so_far, problem=clean(str(error))))
    store(tally, always=True)
    if tally.is_interrupted:
        raise KeyboardInterrupt
    for note in tally.notes:
        say(note)
    problem = None if tally.checked or tally.findings else "no call was checked"
    return replace(report, fuzz=replace(so_far, problem=problem))


def _earlier_causes(plan: NightPlan, report: JobReport) -> set[str]:
    """As for cells, only a night that finished can make tonight's finding look old.

    A known fault cannot, since one cause may cover an unknown fault too.
    """
    return {
        finding.cause
        for each in archive.read([plan.results]).reports
        if (each.environment, each.place) == (report.environment, report.place)
        if each.status is JobStatus.DONE and each.fuzz
        for finding in each.fuzz.findings
        if not finding.advisory
    }


def _for_the_report(finding: FuzzFinding, earlier: Collection[str]) -> NightlyFinding:
    path = Path(finding.case)
    is_new = not finding.advisory and finding.cause not in earlier
    named = replace(finding, case=path.name)
    return NightlyFinding(**vars(named), source=path.read_text(encoding="utf-8"), new=is_new)
