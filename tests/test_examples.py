import re

from support import ROOT


def test_the_workflow_runs_no_code_from_forks_on_a_self_hosted_runner():
    text = re.sub(r" *#.*", "", (ROOT / "examples/github-actions/nightly.yml").read_text())
    triggers = re.findall(r"^  (\w+):", text.partition("\non:")[2].partition("\n\n")[0], re.M)
    assert triggers == ["schedule", "workflow_dispatch"]
    first_step = text.partition("steps:")[2].split("\n      - ")[1]
    assert "'self-hosted' && !github.event.repository.private" in first_step
    assert first_step.endswith("exit 1")


def test_the_gates_workflow_starts_for_every_pull_request():
    text = re.sub(r" *#.*", "", (ROOT / "examples/github-actions/upgrade-gate.yml").read_text())
    assert "\non: pull_request\n" in text and "paths" not in text
