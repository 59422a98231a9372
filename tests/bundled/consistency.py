"""Whether the bundled cases, their expectations and the published runs agree with each other."""

import dataclasses
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import urlsplit

from bundled_tables import ALL, MEASURED, PASSED, SMALL
from support import ROOT
from torchrepro.model.expectations import weigh
from torchrepro.model.modes import MODES
from torchrepro.model.records import Expected
from torchrepro.model.versions import in_range
from torchrepro.protocol import Outcome
from torchrepro.services import catalog

FAULT_WORDS = re.compile(r"illegal memory access|misaligned address")
PLACES = ("/home/", "/root/", "/tmp/", "/opt/")
PROBED = {row.case for row in MEASURED} | {*PASSED.split()}


def inconsistencies(cases, runs):
    """A sentence for each. `cases` maps each bundled name to its `CaseInfo`."""
    sightings = defaultdict(list)
    for run in runs:
        if not run.finished:
            yield f"{run.header.id} was cut short"
        for cell in run.cells:
            sightings[cell.case].append((run.header.stack, cell))
    yield from _in_the_files(cases)
    for folder in sorted({Path(case.path).parent for case in cases.values()}):
        members = {name for name, case in cases.items() if Path(case.path).parent == folder}
        yield from _in_the_expectations(catalog.expectations_in(folder), members, sightings)
    for name, case in cases.items():
        yield from (f"{name} lacks {each}" for each in missing_metadata(case))
        yield from _in_the_claims(case, sightings[name])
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
    if folder != "forum":  # Two of those threads can no longer be found.
        rules["a link"] = (case.source or "").startswith("https://")
        rules["how it differs"] = case.differs
    if any("far above" in phrase for phrase in case.symptom):
        rules["a control"] = any(each.control for each in case.variants)
    return [rule for rule, holds in rules.items() if not holds]


def _in_the_files(cases):
    for path in sorted(ROOT.glob("results/published/*.jsonl")):
        text = path.read_text()
        if json.loads(text.partition("\n")[0])["id"] != path.stem:
            yield f"{path.name} is not named by its run's id"
        yield from (f"{path.name} holds a path in {each}" for each in PLACES if each in text)
    for path in set(ROOT.glob("cases/*/*.py")) ^ {Path(case.path) for case in cases.values()}:
        yield f"{path.name} is not a case with a name of its own"
    for name in {*PROBED, *SMALL} - cases.keys():
        yield f"bundled_tables.py names {name}, which is no case"
    links = Counter(
        case.source
        for case in cases.values()
        if case.kind != "model" and urlsplit(case.source).path != "/"
    )
    if len(links) < 80:
        yield f"only {len(links)} reports are linked"
    yield from (f"{link} is more than one case" for link, count in links.items() if count > 1)


def _in_the_expectations(known, members, sightings):
    """They must cover each published failure and no pass, and each must rest on a failure."""
    for name in sorted(members):
        for stack, cell in sightings[name]:
            expected = weigh(dataclasses.replace(cell, expected=None), stack, known).expected
            if expected is not (Expected.KNOWN if cell.outcome.failed else None):
                outcome = cell.outcome.value
                yield f"{cell.label} on torch {stack.torch} is {outcome}, against its expectations"
    for entry in known:
        seen = sightings[entry.case]
        rules = {
            "is in another case's folder": entry.case in members,
            "has no report or reason": entry.report or entry.reason,
            "lacks modes, outcome or signature": entry.modes and entry.outcome and entry.signature,
            "rests on no published failure": any(
                entry.applies(cell, stack) and entry.covers(cell) for stack, cell in seen
            ),
        }
        yield from (f"an expectation of {entry.case} {why}" for why, ok in rules.items() if not ok)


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
        published = defaultdict(set)
        for stack, cell in sightings:
            is_probed = in_range(stack.torch, "2.11") and in_range(stack.cudnn, cudnn)
            if cell.device == "cuda" and is_probed:
                published[cell.variant, cell.mode].add(cell.outcome.value)
                if cell.matches_report != cell.outcome.failed:
                    yield f"{cell.label} with cuDNN {cudnn} fails in another way than its report"
                if any("not reach" in note for note in cell.notes):
                    yield f"{cell.label} with cuDNN {cudnn} missed its claimed path"
        if published != wanted:
            yield f"{case.name} with cuDNN {cudnn} does not do what its probe did"
