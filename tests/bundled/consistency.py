"""Whether the bundled cases, their advisories and the published runs agree with each other."""

import gzip
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import urlsplit

from bundled_tables import ALL, MEASURED, PASSED, SMALL
from support import ROOT
from torchrepro.model.advisories import weighing
from torchrepro.model.cells.modes import MODES
from torchrepro.model.known.expectations import unweighed
from torchrepro.model.running import resuming
from torchrepro.model.versions import in_range
from torchrepro.services import advisory_files
from torchrepro.shared.messages.outcomes import JUDGE_VERSION, Outcome

FAULT_WORDS = re.compile(r"illegal memory access|misaligned address")
FOUND = ROOT / "docs/found.md"
FOLDERS = (ROOT / "results/published", ROOT / "results/partial")
PLACES = ("/home/", "/root/", "/tmp/", "/opt/")
PROBED = {row.case for row in MEASURED} | {*PASSED.split()}


def inconsistencies(cases, runs):
    """A sentence for each. `cases` maps each bundled name to its `CaseInfo`."""
    sightings = defaultdict(list)
    for run in runs:
        if not run.finished:
            yield f"{run.header.id} was cut short"
        if run.header.judge != JUDGE_VERSION:
            yield f"{run.header.id} is of another judge; tools/make_grid.py measures anew"
        for cell in run.cells:
            sightings[cell.case].append((run.header.stack, cell))
            if cell.outcome is Outcome.INCONCLUSIVE:
                yield f"{cell.label} is inconclusive on torch {run.header.stack.torch}"
    yield from _in_the_files(cases)
    yield from _in_the_advisories(runs, advisory_files.bundled(), cases)
    for name, case in cases.items():
        yield from (f"{name} lacks {each}" for each in missing_metadata(case))
        yield from (
            f"{cell.label} on torch {stack.torch} was timed on a busy machine; resume its run"
            for stack, cell in sightings[name]
            if resuming.was_disturbed(cell, case)
        )
        yield from _in_the_claims(case, sightings[name])
        yield from _healthy_side(case, sightings[name])
        if name in PROBED:
            yield from _against_the_probe(case, sightings[name])


def missing_metadata(case):
    folder = Path(case.path).parent.name
    faults = any(FAULT_WORDS.search(phrase) for phrase in case.symptom)
    rules = {
        "a trigger": case.trigger.endswith("."),
        "its folder as its family": case.family and folder in (case.family, "forum"),
        "faults_gpu": not faults or any(each.faults_gpu for each in case.variants),
        "real modes in reaches": all(
            any(mode.startswith(start) for mode in MODES)
            for variant in case.variants
            for start in variant.reaches
        ),
    }
    if case.kind != "model":
        rules["a symptom"] = case.symptom
        rules["a variant named reported"] = case.variants[0].name == "reported"
    if case.kind == "found":
        rules["a section in docs/found.md"] = f"## {case.name}" in FOUND.read_text()
    elif folder != "forum":  # Two of those threads can no longer be found.
        rules["a link"] = (case.source or "").startswith("https://")
        rules["how it differs"] = case.differs
    if any("far above" in phrase for phrase in case.symptom):
        rules["a control"] = any(each.control for each in case.variants)
    return [rule for rule, holds in rules.items() if not holds]


def _in_the_files(cases):
    for path in (each for folder in FOLDERS for each in folder.glob("*.jsonl")):
        yield f"{path.name} should be packed by gzip -9n"
    for path in (each for folder in FOLDERS for each in folder.glob("*.jsonl.gz")):
        text = gzip.decompress(path.read_bytes()).decode()
        if json.loads(text.partition("\n")[0])["id"] != path.name.removesuffix(".jsonl.gz"):
            yield f"{path.name} is not named by its run's id"
        yield from (f"{path.name} holds a path in {each}" for each in PLACES if each in text)
    for path in set(ROOT.glob("cases/*/*.py")) ^ {Path(case.path) for case in cases.values()}:
        yield f"{path.name} is not a case with a name of its own"
    yield from (
        f"{each} should be derived, not typed" for each in ROOT.glob("cases/*/expectations.toml")
    )
    for name in {*PROBED, *SMALL} - cases.keys():
        yield f"bundled_tables.py names {name}, which is no case"
    links = Counter(
        case.source
        for case in cases.values()
        if case.kind not in ("model", "found") and urlsplit(case.source).path != "/"
    )
    if len(links) < 80:
        yield f"only {len(links)} reports are linked"
    yield from (f"{link} is more than one case" for link, count in links.items() if count > 1)


def _in_the_advisories(runs, advisories, cases):
    """They must know each failure that a run saw in a case as it is today."""
    for run in runs:
        stack = run.header.stack
        for cell in run.cells:
            case = cases.get(cell.case)
            if cell.outcome.failed and case and cell.source_hash == case.source_hash:
                advisory = advisories.by_case.get(cell.case)
                found = weighing.weigh(unweighed(cell), stack, advisory)
                if found.is_new_failure:
                    yield f"{cell.label} on torch {stack.torch} is red: {why_red(found)}"


def why_red(cell):
    if cell.advisory:
        return f"it has come back: {cell.advisory.came_back}"
    return "it fails in another way" if cell.expected else "no other run saw it fail"


def _healthy_side(case, sightings):
    """A variant that passes beside a failing one shows that the report's trigger is the cause."""
    if case.kind == "model":
        return
    if len(case.variants) < 2:
        yield f"{case.name} has no variant on the healthy side of its edge"
        return
    passed, failed = defaultdict(set), defaultdict(set)
    for stack, cell in sightings:
        if cell.outcome.ran:
            (failed if cell.outcome.failed else passed)[stack, cell.mode].add(cell.variant)
    names = {each.name for each in case.variants}
    whole = [place for place, variants in failed.items() if names <= variants | passed[place]]
    if whole and not any(passed[place] - failed[place] for place in whole):
        yield f"{case.name} fails in all of its variants wherever it fails"


def _in_the_claims(case, sightings):
    claims = {variant.name: variant.reaches for variant in case.variants}
    reached = defaultdict(bool)
    for _, cell in sightings:
        for start, claim in claims.get(cell.variant, {}).items():
            if cell.outcome is Outcome.PASS and cell.mode.startswith(start):
                paths = (*cell.kernels, *cell.backend)
                reached[cell.label, claim] |= any(claim in path for path in paths)
    yield from (
        f"{label} never reached {claim}" for (label, claim), ok in reached.items() if not ok
    )


def _against_the_probe(case, sightings):
    rows = [row for row in MEASURED if row.case == case.name]
    for row in rows:
        if not any(each.name == row.variant and "cuda" in each.devices for each in case.variants):
            yield f"{case.name} has no GPU variant {row.variant}"
    for cudnn in ("9.14", "9.19"):
        wanted = {(each.name, mode): {"pass"} for each in case.variants for mode in ALL}
        for row in rows:
            if cudnn in row.cudnn:
                wanted.update({(row.variant, mode): {row.outcome} for mode in row.modes})
            for mode in row.skips:
                del wanted[row.variant, mode]
        published = defaultdict(set)
        for stack, cell in sightings:
            is_probed = in_range(stack.torch, "2.11") and in_range(stack.cudnn, cudnn)
            if cell.mode in ALL and is_probed and cell.outcome.ran:
                published[cell.variant, cell.mode].add(cell.outcome.value)
                if cell.matches_report != cell.outcome.failed:
                    yield f"{cell.label} with cuDNN {cudnn} fails in another way than its report"
                if any("not reach" in note for note in cell.notes):
                    yield f"{cell.label} with cuDNN {cudnn} missed its claimed path"
        # The probe ran `reported` and the variants that it names. Later ones may be unmeasured.
        probed = {"reported", *(row.variant for row in rows)}
        if published != {k: v for k, v in wanted.items() if k[0] in probed or k in published}:
            yield f"{case.name} with cuDNN {cudnn} does not do what its probe did"
