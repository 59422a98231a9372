"""The bundled cases: their metadata, and that what they claim is what published runs show."""

import dataclasses
import re
import sys

import pytest
from consistency import PROBED, inconsistencies, missing_metadata

from bundled_tables import SMALL
from support import cell, run
from torchrepro.model.advisories import deriving
from torchrepro.model.cells.cases import on_request
from torchrepro.model.cells.modes import MODES
from torchrepro.services import advisory_files, catalog
from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo
from torchrepro.shared.messages.outcomes import JUDGE_VERSION, Outcome
from torchrepro.shared.messages.stacks import KERNEL_PACKAGES, Stack

FILES = catalog.bundled()


def test_the_cases_their_advisories_and_the_published_runs_agree(bundled_cases, published):
    assert list(inconsistencies(bundled_cases, published)) == []


def test_a_case_reads_nothing_that_could_outdate_its_kept_verdict():
    allowed = {*sys.stdlib_module_names, "torch", "torchvision", "torchrepro"} - {"os", "importlib"}
    for name, path in FILES.items():
        source = path.read_text()
        # A kept verdict is filed under the stack, which holds these packages' releases.
        packages = KERNEL_PACKAGES.keys() if path.parent.name == "kernels" else set()
        assert (
            set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?: import| as|$)", source, re.M))
            <= allowed | packages
        ), name
        assert "make.data" in source or not re.search(r"\b(open|load|read_\w+)\(", source), name


def test_every_inconsistency_is_reported(bundled_cases):
    """The published runs are replaced by one that contradicts the cases in several ways."""
    stack = Stack("2.11.0", cudnn="9.19.0", gpu="NVIDIA H100")
    maml, gan = bundled_cases["maml_second_order"], bundled_cases["gan_generator_conv"]
    crash = {"outcome": "crash", "signature": "SIGSEGV", "source_hash": maml.source_hash}
    contrary = run(
        *(cell(maml.name, each.name, **crash) for each in maml.variants),
        cell("lstm_long_sequence", mode="cuda-cudnn-default", backend=("native",)),
        cell("conv2d_dilated_bf16_slow", checked=False),
        stack=stack,
        finished=False,
        judge=JUDGE_VERSION - 1,
    )
    cases = {**bundled_cases, gan.name: dataclasses.replace(gan, variants=gan.variants[:1])}
    found = "\n".join(inconsistencies(cases, [contrary]))
    for words in [
        "run was cut short",
        "run is of another judge",
        "conv2d_dilated_bf16_slow[reported-cpu-native] on torch 2.11.0 was timed on a busy machine",
        "maml_second_order[reported-cpu-native] on torch 2.11.0 is red",
        "maml_second_order fails in all of its variants",
        "gan_generator_conv has no variant on the healthy side",
        "lstm_long_sequence[reported-cuda-cudnn-default] never reached",
        "lstm_long_sequence with cuDNN 9.19 does not do what its probe did",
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


def test_the_advisories_the_faults_page_and_the_readmes_counts_are_current(
    faults_script, bundled_cases, published
):
    advisories = deriving.derive(published, bundled_cases)
    for path, text in faults_script["rewritten"](advisories, bundled_cases).items():
        is_current = path.read_text() == text  # pytest is slow to show how long texts differ.
        assert is_current, f"{path.name} is out of date; run: python tools/derive_advisories.py"
    assert advisory_files.bundled() == advisories


def test_a_wrong_count_in_the_readme_is_corrected(faults_script, bundled_cases):
    def corrected(text):
        return faults_script["readme"](text, advisory_files.bundled(), bundled_cases)

    right = corrected(faults_script["README"].read_text())
    wrong = re.sub(r"\d+ cases fail", "0 cases fail", right)
    assert corrected(wrong) == right != wrong


def test_the_faults_table_orders_releases_and_leaves_skips_out(faults_script):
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
    cases = {name: CaseInfo(name, "/a/b.py", "", (VariantInfo(),)) for name in ("conv", "sound")}
    advisories = deriving.derive(runs, cases)
    text = faults_script["tables"](advisories)
    assert "| conv | CPU, native | `y has NaN` † | 2.1.0 | 2.9.1 to 2.10.0 | 2.11.0 |" in text
    assert "sound" not in text
    assert faults_script["unlike_their_reports"](advisories) == [
        "conv[reported] (CPU, 2.9.1 to 2.10.0): y has NaN"
    ]


def test_a_case_can_be_heavy_on_one_device(project, runner):
    (case,) = runner.cases(project.case('@case(heavy="cpu")\ndef big(make): ...'))
    assert [on_request(case.variants[0], each) for each in ("cpu", "cuda")] == [("heavy",), ()]


def test_the_code_of_gpu_only_variants_runs_on_a_cpu(bundled_cases, runner):
    """At small sizes. It shows that a step and its reference agree, and nothing of a GPU."""
    failed = {}
    for name, case in bundled_cases.items():
        variant = next((each for each in case.variants if "cpu" not in each.devices), None)
        if variant and (name in SMALL or (name in PROBED and variant.memory <= 1)):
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
