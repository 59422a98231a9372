"""The bundled cases: their metadata, and that what they claim is what published runs show."""

import dataclasses
import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from bundled_tables import ALL, MEASURED, PASSED, SMALL
from support import ROOT, cell, run
from torchrepro.model.cases import on_request
from torchrepro.model.expectations import in_range, weigh
from torchrepro.model.modes import MODES
from torchrepro.model.records import Expected
from torchrepro.protocol import Outcome, Stack
from torchrepro.services import catalog
from torchrepro.services.execution.runner import Job

FILES = catalog.bundled()
FAULTS = runpy.run_path(str(ROOT / "docs/faults.py"))
FAULT_WORDS = re.compile(r"illegal memory access|misaligned address")


@pytest.fixture(scope="module")
def cases(runner):
    found = {name: runner.cases(path) for name, path in FILES.items()}
    assert {name: [case.name for case in held] for name, held in found.items()} == {
        name: [name] for name in FILES
    }
    return {name: case for name, (case,) in found.items()}


@pytest.fixture(scope="module")
def sightings():
    found = defaultdict(list)
    for each in FAULTS["published"]():
        for seen in each.cells:
            found[seen.case].append((each.header.stack, seen))
    return found


def gaps(case):
    """What a bundled case lacks."""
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


def test_every_file_is_a_case_with_a_name_of_its_own():
    assert sorted(FILES.values()) == sorted(ROOT.glob("cases/*/*.py"))


def test_every_case_has_its_metadata(cases):
    assert {name: gaps(case) for name, case in cases.items() if gaps(case)} == {}


def test_a_bare_case_lacks_its_metadata(project, runner):
    path = project.case('@case(symptom="misaligned address")\ndef bare(make): ...')
    assert gaps(*runner.cases(path)) == [
        "a trigger",
        "its folder as its family",
        "faults_gpu",
        "a link",
        "how it differs",
    ]


def test_each_report_is_one_case(cases):
    links = Counter(
        case.source
        for case in cases.values()
        if case.kind != "model" and urlsplit(case.source).path != "/"
    )
    assert len(links) >= 80
    assert max(links.values()) == 1


def test_seen_means_that_a_published_run_shows_the_reported_failure(cases, sightings):
    shown = {name for name in cases if any(each.matches_report for _, each in sightings[name])}
    assert {name for name, case in cases.items() if case.seen} == shown


def test_each_claimed_path_was_reached_where_its_mode_has_passed(cases, sightings):
    reached = defaultdict(bool)
    for name, case in cases.items():
        claims = {variant.name: variant.reaches for variant in case.variants}
        for _, seen in sightings[name]:
            for start, claim in claims.get(seen.variant, {}).items():
                if seen.outcome is Outcome.PASS and seen.mode.startswith(start):
                    paths = (*seen.kernels, *seen.backend)
                    reached[seen.label, claim] |= any(claim in path for path in paths)
    assert reached
    assert [claim for claim, was in reached.items() if not was] == []


def test_expectations_cover_every_published_failure_and_no_pass(sightings):
    stray = [
        f"{seen.label} on torch {stack.torch}"
        for name, path in FILES.items()
        if sightings[name]
        for known in [catalog.expectations_in(path.parent)]
        for stack, seen in sightings[name]
        if weigh(dataclasses.replace(seen, expected=None), stack, known).expected
        is not (Expected.KNOWN if seen.outcome.failed else None)
    ]
    assert stray == []


@pytest.mark.parametrize("folder", sorted({path.parent.name for path in FILES.values()}))
def test_each_expectation_rests_on_a_published_failure(folder, sightings):
    for known in catalog.expectations_in(ROOT / "cases" / folder):
        assert FILES[known.case].parent.name == folder
        assert known.report or known.reason, known
        assert known.modes and known.outcome and known.signature, known
        assert any(
            known.applies(seen, stack) and known.foresees(seen)
            for stack, seen in sightings[known.case]
        ), known


def test_the_faults_page_is_current():
    text = FAULTS["PAGE"].read_text()
    assert FAULTS["page"](text, FAULTS["published"]()) == text, "run: python docs/faults.py"


def test_the_faults_table_orders_releases_and_leaves_skips_out():
    outcomes = {
        "2.10.0": "wrong",
        "2.9.1": "wrong",
        "2.1.0": "pass",
        "2.11.0": "pass",
        "1.9": "skip",
    }
    runs = [
        run(cell(outcome=outcome, signature="y has NaN"), cell("sound"), stack=Stack(torch))
        for torch, outcome in outcomes.items()
    ]
    text = FAULTS["tables"](runs)
    assert "| conv | `cpu-native` | `y has NaN` | 2.9.1 to 2.10.0 | 2.1.0, 2.11.0 |" in text
    assert "sound" not in text


def test_a_case_can_be_heavy_on_one_device(project, runner):
    (case,) = runner.cases(project.case('@case(heavy="cpu")\ndef big(make): ...'))
    assert [on_request(case.variants[0], each) for each in ("cpu", "cuda")] == [("heavy",), ()]


def test_the_code_of_gpu_only_variants_runs_on_a_cpu(cases, runner):
    """At small sizes. It shows that a step and its reference agree, and nothing of a GPU."""
    failed = {}
    for name, case in cases.items():
        variant = next((each for each in case.variants if "cpu" not in each.devices), None)
        if variant and case.kind != "model" and Path(case.path).parent.name != "forum":
            assert name in SMALL or variant.memory <= 1, f"give {name} small sizes in SMALL"
            on_cpu = dataclasses.replace(variant, devices=("cpu",), memory=1, control=None)
            seen = runner.run(Job(case, on_cpu, MODES["cpu-onednn"], SMALL.get(name, {})))
            if seen.outcome is not Outcome.PASS or not seen.checked:
                failed[name] = seen.message
    assert failed == {}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(5))
def test_bfloat16_rounding_between_layers_is_no_fault(seed, run_case):
    cell = run_case(FILES["mobilenet_v3_step"], variant="bfloat16", seed=seed)
    assert cell.outcome is Outcome.PASS, cell.message


def test_the_gpu_tables_name_real_variants(cases):
    for row in MEASURED:
        assert "cuda" in cases[row.case].variant(row.variant).devices
    assert {*PASSED.split(), *SMALL} <= cases.keys()


@pytest.mark.parametrize("cudnn", ["9.14", "9.19"])
@pytest.mark.parametrize("name", sorted({row.case for row in MEASURED} | {*PASSED.split()}))
def test_a_gpu_report_does_what_its_probe_did(name, cudnn, cases, sightings):
    wanted = {(each.name, mode): {"pass"} for each in cases[name].variants for mode in ALL}
    for row in MEASURED:
        if row.case == name and cudnn in row.cudnn:
            wanted.update({(row.variant, mode): {row.outcome} for mode in row.modes})
    published = defaultdict(set)
    for stack, seen in sightings[name]:
        if seen.device == "cuda" and in_range(stack.torch, "2.11") and in_range(stack.cudnn, cudnn):
            published[seen.variant, seen.mode].add(seen.outcome.value)
            assert seen.matches_report == seen.outcome.failed
            assert not [note for note in seen.notes if "not reach" in note]
    assert published == wanted
