"""Real runs against the bundled advisories."""

import json
import runpy
import shutil
import subprocess
import sys

import pytest

from support import ROOT
from torchrepro.model.advisories import deriving, file_format
from torchrepro.model.advisories.records import release
from torchrepro.services import advisory_files, catalog

QUICK = ("--no-timing", "--mode=cpu-onednn")
PUBLISHED = runpy.run_path(str(ROOT / "tools/derive_advisories.py"))["published"]
# torch 2.0 could not differentiate oneDNN's LSTM twice. This makes today's torch say the same.
RETURN = """

def _as_in_torch_2_0(self, *inputs):
    raise RuntimeError("derivative for mkldnn_rnn_layer_backward is not implemented")


torch.nn.LSTM.forward = _as_in_torch_2_0
"""


def checkout(project, *names):
    """A copy of some bundled cases with their advisories, as in someone's clone."""
    bundled = catalog.bundled()
    for path in (*(bundled[name] for name in names), ROOT / "cases" / advisory_files.FILE):
        project.write(path.relative_to(ROOT), path.read_text())
    return [project.path / bundled[name].relative_to(ROOT) for name in names]


def test_a_release_that_the_advisories_lack_is_green_and_lists_its_faults(project, runner):
    paths = checkout(project, "ctc_log_prob_gradient", "group_norm_large_mean", "bf16_matmul_sum")
    ours = release(runner.stack.torch)
    others = [each for each in PUBLISHED() if release(each.header.stack.torch) != ours]
    advisories = deriving.derive(others, {c.name: c for p in paths for c in runner.cases(p)})
    assert ours not in advisories.torch
    project.write(f"cases/{advisory_files.FILE}", file_format.dumps(advisories))
    result = project.cli("run", "cases", *QUICK, "-n2")
    assert (result.status, "known faults: 2 present, 2 of them silent" in result.out) == (0, True)
    way_round = advisories.by_case["group_norm_large_mean"].workaround
    assert f", no fix known; way round: {way_round}" in result.out
    assert "  group_norm_large_mean (silent): found in 1." in result.out
    assert project.cli("run", "cases", *QUICK, "--strict", "-k", "ctc").status == 1


def test_a_planted_return_of_a_fixed_bug_is_red_until_it_is_accepted(project):
    (path,) = checkout(project, "lstm_double_backward_onednn")
    assert project.cli("run", "cases", *QUICK).status == 0
    path.write_text(path.read_text() + RETURN)
    result = project.cli("run", "cases", *QUICK)
    assert result.status == 1
    assert result.out.count("this fault has come back: it was fixed in 2.1.") == 2
    project.cli("accept", "latest")
    assert project.cli("run", "cases", *QUICK).status == 0
    assert project.cli("compare", "latest~2", "latest").status == 1


def test_only_a_case_as_it_was_shipped_keeps_its_verdict(project):
    def is_judged_again():
        for _ in range(2):
            assert project.cli("run", "cases", *QUICK, "-k", "reported").status == 0
        return any("reference" in each.phases_s for each in project.runs()[-1].cells)

    (path,) = checkout(project, "lstm_double_backward_onednn")
    assert not is_judged_again()
    path.write_text(path.read_text() + "# An edited case may import a helper.\n")
    assert is_judged_again()


def test_a_run_says_that_it_selected_nothing_or_found_nothing_to_resume(project):
    checkout(project, "lstm_double_backward_onednn")
    assert "no cell was selected" in project.cli("run", "cases", *QUICK, "-k", "zzz").out
    assert "not resumed: no earlier run" in project.cli("run", "cases", *QUICK, "--resume").out


@pytest.mark.parametrize("folder", ["mine", "cases/norm", "cases/mine"])
def test_a_users_namesake_gets_no_advisory(project, folder):
    bundled = catalog.bundled()["group_norm_large_mean"]
    own = project.write(f"{folder}/{bundled.name}", bundled.read_text())
    if folder == "cases/mine":
        checkout(project)
    assert advisory_files.of_case(bundled, "group_norm_large_mean")
    assert advisory_files.of_case(own, "group_norm_large_mean") is None


def test_the_bundled_case_is_known_beside_a_red_namesake(project):
    bundled = catalog.bundled()["group_norm_large_mean"]
    project.write(f"mine/{bundled.name}", bundled.read_text())
    assert project.cli("run", bundled, "mine", *QUICK, "-k", "reported").status == 1
    red = {each.case: each.is_new_failure for each in project.runs()[0].cells}
    assert red == {"norm/group_norm_large_mean": False, "mine/group_norm_large_mean": True}
    listed = json.loads(project.cli("list", bundled, "mine", "--json").out)
    assert [each["seen"] for each in listed] == [True, False]


def test_damaged_advisories_stop_the_run(project):
    checkout(project, "bf16_matmul_sum")
    project.write(f"cases/{advisory_files.FILE}", "<<<<<<< HEAD")
    result = project.cli("run", "cases", *QUICK)
    assert (result.status, "advisories.json: Expecting value" in result.out) == (2, True)


def test_the_verb_answers_from_a_wheels_layout_with_no_torch(project):
    package = project.path / "site/torchrepro"
    shutil.copytree(ROOT / "harness/torchrepro", package)
    shutil.copytree(ROOT / "cases", package / "cases")
    project.write("site/torch.py", "raise SystemExit('torch was imported')")

    def ask(*words):
        command = [sys.executable, "-m", "torchrepro", "advisories", *words]
        return subprocess.run(command, cwd=package.parent, capture_output=True, text=True)

    found = {each["case"]: each for each in json.loads(ask("--torch=2.5.1", "--json").stdout)}
    entry = found["sdpa_nan_query"]
    assert (entry["silent"], entry["ranges"][0]["introduced"]) == (True, "2.5.1")
    assert entry["source"].startswith("https://") and "lstm_double_backward_onednn" not in found
    assert "CPU: found in 2.5.1, fixed in 2.6.0 [length_16]" in ask("--torch=2.5").stdout
    assert "No published run has torch 2.4.0. The nearest" in ask("--torch=2.4.0").stdout
    slip = ask("--torch=2,5")
    assert (slip.returncode, "did you mean 2.5?" in slip.stderr) == (2, True)
