"""Making a watched run's findings ready to use: looked into, recognised, and written as cases."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchrepro.model.advisories.recognising import Sighted
from torchrepro.model.cells import modes
from torchrepro.model.errors import UserError
from torchrepro.model.known import triggers
from torchrepro.model.programs import checks
from torchrepro.model.programs.checks import Checked, Finding, Reached
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services import call_files, known_calls
from torchrepro.services.execution.runner import Runner
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import deferred_work
from torchrepro.services.programs.workspaces import scratch_folder
from torchrepro.shared.calls import call_changes
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack
from torchrepro.shared.operators.table import plain_name

_MOST_CASES_RUN = 5
_INTERPRETER_S = 20.0


def finish(
    program: str,
    processes: Sequence[Process],
    ending: Ending,
    interpreter: Interpreter,
    out: Path | None,
) -> Checked:
    """The scratch folder must still be there. With no `out`, no case is written."""
    if not ending.interrupted:
        processes = deferred_work.done(processes, interpreter)
    checked = checks.gather(program, processes, ending)
    stack = checked.stack
    if stack is None:
        return checked
    faults = _sharing_investigations(checked.faults)
    faults = [_recognised(each, stack) for each in faults]
    if out is not None:
        origin = f"Found by torchrepro check in {program}, on torch {stack.torch}."
        faults = _with_cases(faults, out, origin)
        with contextlib.suppress(KeyboardInterrupt):
            faults = faults if ending.interrupted else _tried_alone(faults, interpreter)
            faults = [
                each if ending.interrupted else interpreted(each, interpreter) for each in faults
            ]
    calls = [(each.call, set(map(plain_name, each.operators))) for each in checked.met]
    met = known_calls.reached(calls, stack).values()
    return replace(
        checked,
        findings=tuple(faults[: len(checked.findings)]),
        harmless=tuple(faults[len(checked.findings) :]),
        reached=tuple(Reached(known, checked.met[at].place) for at, known in met),
    )


def _sharing_investigations(findings: Sequence[Finding]) -> list[Finding]:
    """Only an operator's first few findings were looked into. The others share a case."""
    looked = (each for each in reversed(findings) if each.investigation and not each.kernel)
    first = {each.operator: each.investigation for each in looked}
    return [replace(e, investigation=e.investigation or first.get(e.operator)) for e in findings]


def _recognised(finding: Finding, stack: Stack) -> Finding:
    """A call that is right in a new process has no fault of this release, however alike."""
    found = finding.investigation
    call = finding.function or finding.call or (found.call if found else None)
    if call is None or call.kernel or (found and found.passes_alone):
        return finding
    is_smallest = found and found.reproduces and found.trigger and not found.call.is_overload
    smallest = found.call if found and is_smallest else None
    operators = triggers.names_in(call.source or "") if call.compiled else set()
    # A function may hand its operator extreme values of its own, as it does for a boolean mask.
    has_values = any(each.values for each in call.tensors.values())
    is_extreme = triggers.has_extreme_values(call if has_values else finding.call or call)
    sighted = Sighted(call, finding.judgement, smallest, operators, is_extreme, is_a_programs=True)
    return replace(finding, known=known_calls.match(sighted, stack))


def _with_cases(findings: Sequence[Finding], out: Path, origin: str) -> list[Finding]:
    written: dict[int, dict[str, str]] = {}
    for each in findings:
        if (found := each.investigation) and id(found) not in written:
            try:
                path = call_files.write(
                    out, found, origin, operator=each.operator, values_file=each.values_file
                )
                written[id(found)] = {"case": str(path)}
            except OSError as error:  # The finding matters more than its case.
                written[id(found)] = {"case_error": f"{out}: {error.strerror}"}
    return [replace(each, **written.get(id(each.investigation), {})) for each in findings]  # type: ignore[arg-type]


def _tried_alone(findings: Sequence[Finding], interpreter: Interpreter) -> list[Finding]:
    wanted = {
        each.case: modes.of_call(found.call)
        for each in findings
        if each.case and (found := each.investigation)
        if found.reproduces or each.values_file or not found.is_complete
    }
    fails = {}
    with contextlib.suppress(UserError), Runner(interpreter) as runner:
        for case, mode in list(wanted.items())[:_MOST_CASES_RUN]:
            outcome = call_files.run_alone(runner, Path(case), mode).outcome
            fails[case] = outcome.failed if outcome.ran else None
    return [_as_its_case_is(each, fails.get(each.case or "")) for each in findings]


def interpreted(finding: Finding, interpreter: Interpreter) -> Finding:
    """Triton's interpreter runs a kernel's source, so it has no fault of the compiler's."""
    found, shown = finding.investigation, finding.kernel
    if not (found and found.call.kernel and shown and finding.case_fails):
        return finding
    call, kernel = found.call, replace(found.call.kernel, is_interpreted=True)
    has_triton = shown.provenance.launches or kernel.fresh is not None
    # It computes with the bits of a bfloat16 as if they were a whole number.
    dtypes = {call.flags.autocast, *(each.dtype for each in call.tensors.values())}
    if call.device == "cpu" or not has_triton or "bfloat16" in dtypes or finding.values_file:
        return finding
    found = replace(found, call=replace(call_changes.on(call, "cpu"), kernel=kernel))
    outcome = None
    with contextlib.suppress(UserError), scratch_folder() as folder, Runner(interpreter) as runner:
        path, mode = call_files.write(folder, found, ""), modes.of_call(found.call)
        outcome = call_files.run_alone(runner, path, mode, _INTERPRETER_S).outcome
    is_known = outcome in (Outcome.PASS, Outcome.WRONG)
    return replace(finding, fails_interpreted=outcome is Outcome.WRONG if is_known else None)


def _as_its_case_is(finding: Finding, fails: bool | None) -> Finding:
    """A case that passes bears out no trigger and no workaround."""
    found = finding.investigation
    if found and fails is False:
        found = replace(found, trigger=(), workarounds=())
    is_passing = bool(finding.case and found and found.passes_alone)
    return replace(finding, investigation=found, case_fails=False if is_passing else fails)
