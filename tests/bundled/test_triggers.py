"""cases/triggers.json is what its script derives from the cases as they are."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT

SCRIPT = "tools/derive_triggers.py"


def check(root, *cases):
    command = [sys.executable, root / SCRIPT, "--check", *cases]
    return subprocess.run(command, capture_output=True, text=True)


def test_some_triggers_are_current_and_an_edited_case_is_named(tmp_path):
    """A layout, extreme values and compiled code, beside a case that calls another operator."""
    for folder in ("cases", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    edited = tmp_path / "cases/norm/case_batch_norm_strided_weight.py"
    edited.write_text(edited.read_text().replace("F.batch_norm(", "F.layer_norm("))
    current = ["instance_norm_channels_last_gradient", "ndtr_lower_tail", "compile_erfinv_tail"]
    result = check(tmp_path, *current, "batch_norm_strided_weight")
    assert result.returncode == 1
    assert result.stderr.endswith("is out of date for batch_norm_strided_weight\n"), result.stderr


@pytest.mark.long
def test_every_trigger_is_current():
    result = check(ROOT)
    assert result.returncode == 0, f"{result.stderr}Run: python {SCRIPT}"
