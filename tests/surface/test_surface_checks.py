"""`check`, the upgrade gate, `fuzz` and `advisories`: their statuses, JSON and case files."""

import json
import sys

import pytest
import torch
from packaging.version import Version
from surface_support import key_paths, missing

import torchrepro

# The real faults that these tests meet are `sdpa_nan_query` and `batch_norm_strided_weight`.
needs_the_faults = pytest.mark.skipif(
    not Version("2.5") <= Version(torch.__version__) < Version("2.17"),
    reason="no published run shows the faults in this release",
)
FINDING_KEYS = ("line", "module", "outcome", "case", "advisory")
ON_THE_CPU = "--mode cpu-onednn -n 1 --seed 1"


def outcomes(shell, case_file):
    shell.run(f"torchrepro run {case_file} --mode cpu-onednn --no-timing", status=1)
    return [each["outcome"] for each in shell.records()[1:-1]]


def upgraded_python(shell):
    path = shell.folder / "newer"
    path.write_text(f'#!/bin/sh\nUPGRADED=1 exec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return "./newer"


@needs_the_faults
def test_check_answers_as_the_release_did_and_its_case_fails_alone(shell):
    found = shell.json("torchrepro check --json --save-tensors -- faulty.py", status=1)
    released = json.loads(shell.read("samples/check-1.json"))
    assert key_paths(released) <= key_paths(found)
    assert (found["format"], found["status"], found["doubt"]) == (1, 1, None)
    assert set(released["reached"]) <= set(found["reached"])
    ((finding,), (before,)) = found["findings"], released["findings"]
    assert [finding[key] for key in FINDING_KEYS] == [before[key] for key in FINDING_KEYS]
    assert finding["operator"] == before["operator"] and finding["found_in"]
    assert (shell.folder / finding["case"]).with_suffix(".tensors.pt").is_file()
    assert outcomes(shell, finding["case"]) == ["wrong"]


@needs_the_faults
def test_the_findings_that_the_release_wrote_still_fail(shell):
    assert outcomes(shell, "samples/findings-1") == ["wrong"] * 3


def test_a_checked_block_has_the_fields_of_the_json(tmp_path):
    layer, done = torch.nn.Linear(3, 2), []
    with torchrepro.check(tmp_path / "findings", steps=2) as report:
        for step in range(5):
            layer(torch.rand(4, 3)).sum().backward()
            done.append(step)
    assert (report.ok, report.status, report.findings) == (True, 0, [])
    assert len(done) <= 2 and isinstance(report.reached, list)
    assert report.coverage["calls"] > report.coverage["checked"] > 0
    assert "rand" in [each["operator"] for each in report.coverage["unchecked"]]
    assert not (tmp_path / "findings").exists()


def test_a_checked_block_names_where_a_loss_overflowed_and_lets_an_error_through(tmp_path):
    weight = torch.full((2,), 100.0, requires_grad=True)
    with pytest.raises(KeyError), torchrepro.check(tmp_path) as report:
        weight.exp().sum().backward()
        raise KeyError
    found = report.to_json()["non_finite"]
    assert missing("non_finite_keys", key_paths(found)) == []
    assert (found["operator"], found["cause"]) == ("exp", "mathematics")
    assert not report.ok and report.findings == []


def test_the_gate(shell):
    found = shell.json(
        f"torchrepro check --env current --python {upgraded_python(shell)} --json -- upgraded.py",
        status=1,
    )
    assert missing("gate_keys", key_paths(found)) == []
    (finding,) = found["findings"]
    assert (finding["outcome"], finding["line"]) == ("changed", "upgraded.py:12")
    assert finding["new"] and (found["status"], found["old"]["status"]) == (1, 0)
    assert [each["text"] for each in found["warnings"]] == ["going away"]


@needs_the_faults
def test_fuzz(shell):
    with shell.start(f"torchrepro fuzz {ON_THE_CPU} --op batch_norm --calls 100 --json >json") as p:
        output = p.communicate()[0]
    found = json.loads(shell.read("json"))
    assert missing("fuzz_keys", key_paths(found)) == [], output
    assert (found["seed"], found["operators"]) == (1, 1) and found["calls"] >= 100
    assert p.returncode == (None in [each["advisory"] for each in found["findings"]])
    (known,) = [e for e in found["findings"] if e["advisory"] == "batch_norm_strided_weight"]
    assert (known["operator"], known["outcome"]) == ("batch_norm", "wrong")
    assert known["case"].startswith("findings/case_batch_norm")
    assert outcomes(shell, known["case"]) == ["wrong"]


def test_advisories(shell):
    listed = shell.json("torchrepro advisories --json")
    assert missing("advisories_keys", key_paths(listed)) == []
    assert {each["status"] for each in listed} == {None}
    listed = shell.json("torchrepro advisories --torch v2.5.1+cu121 --json")
    assert {each["status"] for each in listed} - {"likely present"} == {"present", "unknown"}
    (found,) = [each for each in listed if each["case"] == "sdpa_nan_query"]
    assert (found["status"], found["silent"]) == ("present", True)
    assert ("2.5.1", "2.6.0") in [(each["introduced"], each["fixed"]) for each in found["ranges"]]
    listed = shell.json("torchrepro advisories --cudnn 91900 --json")
    assert listed and all(any(r["cudnn"] for r in each["ranges"]) for each in listed)
