"""The bundled cases: their metadata, and that what they claim is what published runs show."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest
from consistency import inconsistencies, missing_metadata

from bundled_tables import SMALL
from support import ROOT, cell, run
from torchrepro.model.cases import on_request
from torchrepro.model.modes import MODES
from torchrepro.protocol import Outcome, Stack
from torchrepro.services import catalog
from torchrepro.services.execution.runner import Job

FILES = catalog.bundled()
FAULTS = runpy.run_path(str(ROOT / "docs/faults.py"))


@pytest.fixture(scope="module")
def cases(runner):
    found = {name: runner.cases(path) for name, path in FILES.items()}
    assert {name: [case.name for case in held] for name, held in found.items()} == {
        name: [name] for name in FILES
    }
    return {name: case for name, (case,) in found.items()}


def test_the_cases_their_expectations_and_the_published_runs_agree(cases):
    assert list(inconsistencies(cases, FAULTS["published"]())) == []


def test_every_inconsistency_is_reported(cases):
    """The published runs are replaced by one that contradicts the cases in several ways."""
    stack = Stack("2.11.0", cudnn="9.19.0", gpu="NVIDIA H100")
    contrary = run(
        cell("maml_second_order", outcome="crash", signature="SIGSEGV", matches_report=True),
        cell("lstm_long_sequence", mode="cuda-cudnn-default", backend=("native",)),
        stack=stack,
        finished=False,
    )
    found = "\n".join(inconsistencies(cases, [contrary]))
    for words in [
        "run was cut short",
        "maml_second_order[reported-cpu-native] on torch 2.11.0 is crash, against its expectations",
        "lstm_long_sequence[reported-cuda-cudnn-default] never reached",
        "lstm_long_sequence with cuDNN 9.19 does not do what its probe did",
        "an expectation of sdpa_nan_query rests on no published failure",
    ]:
        assert words in found


def test_a_bare_case_lacks_its_metadata(project, runner):
    path = project.case('@case(symptom="misaligned address")\ndef bare(make): ...')
    assert missing_metadata(*runner.cases(path)) == [
        "a trigger",
        "its folder as its family",
        "faults_gpu",
        "a link",
        "how it differs",
    ]


def test_the_faults_page_and_the_readmes_counts_are_current():
    for path, text in FAULTS["rewritten"](FAULTS["published"]()).items():
        assert path.read_text() == text, "run: python docs/faults.py"


def test_a_wrong_count_in_the_readme_is_corrected():
    right = FAULTS["README"].read_text()
    wrong = re.sub(r"\d+ cases fail", "0 cases fail", right)
    assert FAULTS["readme"](wrong, FAULTS["published"]()) == right != wrong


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
