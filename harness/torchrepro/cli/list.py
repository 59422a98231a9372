"""`torchrepro list`: the cases."""

import argparse
import textwrap

from torchrepro.cli import options
from torchrepro.model import text
from torchrepro.model.cells import modes
from torchrepro.model.cells.cases import on_request, public_file
from torchrepro.model.errors import Exit, UserError
from torchrepro.services import advisory_files, catalog
from torchrepro.services.execution.runner import CaseFileError, Runner
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.suggestions import unknown


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_cases(parser)
    options.add_stack(parser)
    add = parser.add_argument
    add("--family", action="append", default=[], help="only this family of operators; repeats")
    add("--device", choices=["cpu", "cuda"], help="only cases that run on this device")
    add("--kind", choices=["bug", "limit", "model", "found"], help="only cases of this kind")
    add("--seen", action="store_true", help="only cases that have been seen to fail")
    add("--on-request", action="store_true", help="only cases with cells that run on request")
    add("-k", metavar="TEXT", help="only cases with this in their name, trigger, symptom or link")
    add("--json", action="store_true", help="print everything known of each, as JSON")


def main(arguments: argparse.Namespace) -> int:
    with Runner(options.interpreter(arguments)) as runner:
        found, status = load_cases(runner, arguments.cases)
    families = {case.family for case in found if case.family}
    for family in arguments.family:
        if family not in families:
            raise UserError(unknown("family", family, families))
    cases = [case for case in found if _wanted(case, arguments)]
    if arguments.json:
        options.print_json([{**encode(case), "file": public_file(case)} for case in cases])
    else:
        rows = [["case", "family", "variants", "marks", "trigger"], *map(_row, cases)]
        print("\n".join(text.table(rows)), text.counted(len(cases), "case"), sep="\n")
    return status


def load_cases(runner: Runner, words: list[str]) -> tuple[list[CaseInfo], Exit]:
    """The cases that load. Each file that does not is named on stderr."""
    cases: list[CaseInfo] = []
    status = Exit.OK
    for target in catalog.resolve(words):
        name = target.selector.case if target.selector else ""
        for path in target.files():
            try:
                cases += [case for case in runner.cases(path) if name in ("", case.name)]
            except CaseFileError as error:
                options.say(f"torchrepro: {error}")
                status = Exit.USAGE
    return list(map(advisory_files.with_seen, cases)), status


def _on_request(case: CaseInfo) -> list[str]:
    return sorted({why for v in case.variants for d in v.devices for why in on_request(v, d)})


def _wanted(case: CaseInfo, arguments: argparse.Namespace) -> bool:
    words = " ".join([case.name, case.trigger, *case.symptom, case.source or ""]).lower()
    return (
        (not arguments.family or case.family in arguments.family)
        and arguments.device in (None, *(d for each in case.variants for d in each.devices))
        and arguments.kind in (None, case.kind)
        and (case.seen or not arguments.seen)
        and (bool(_on_request(case)) or not arguments.on_request)
        and (arguments.k or "").lower() in words
    )


def _row(case: CaseInfo) -> list[str]:
    marks = [] if case.kind == "bug" else [case.kind]
    marks += ["seen"] if case.seen else []
    marks += [modes.COMPILE] if any(each.compiled for each in case.variants) else []
    marks += _on_request(case)
    trigger = textwrap.shorten(case.trigger, 80, placeholder="...")
    return [case.name, case.family or "-", str(len(case.variants)), ",".join(marks) or "-", trigger]
