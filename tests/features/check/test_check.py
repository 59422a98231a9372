"""`torchrepro check` on programs that are sound, meet a real fault, raise, crash or are stopped."""

import json
import signal
import subprocess
import sys

import pytest
from packaging.version import Version

from support import wait_for

HEAD = "import os, sys, time, torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
# The bundled case `batch_norm_strided_weight`, as a model would meet it.
STRIDED_WEIGHT = """\
x, weight = torch.randn(8, 3, requires_grad=True), torch.randn(6)[::2]
y = F.batch_norm(x, None, None, weight, training=True)
(y * torch.randn(8, 3)).sum().backward()
"""


def check(project, body, *options, command=("train.py",)):
    project.write("train.py", HEAD + body)
    result = project.cli("check", "--json", *options, "--", *command)
    return result, json.loads(result.out)


@pytest.fixture
def has_the_fault(runner):
    if not Version("2.0") <= Version(runner.stack.torch) < Version("2.17"):
        pytest.skip("no published run shows the fault in this release")


def test_a_real_fault_has_its_line_its_advisory_a_way_round_and_a_case(project, has_the_fault):
    result, found = check(project, STRIDED_WEIGHT)
    (finding,) = found["findings"]
    assert (result.status, finding["line"]) == (1, "train.py:5")
    assert finding["advisory"] == "batch_norm_strided_weight"
    assert "batch_norm_strided_weight" in found["reached"]
    assert "contiguous" in finding["workarounds"][0] and "weight" in finding["trigger"]
    assert finding["case_fails"] and (project.path / finding["case"]).is_file()


def test_a_program_that_raises_keeps_its_output_and_is_not_clean(project):
    body = "print(__name__, sys.argv)\nF.layer_norm(torch.ones(2, 3).relu(), [4])\n"
    project.write("train.py", HEAD + body)
    words = ["train.py", "--json", "a b", "--", "-h"]
    alone = subprocess.run(
        [sys.executable, *words], cwd=project.path, capture_output=True, text=True
    )
    result = project.cli("check", "--", "python", *words)
    assert (result.status, result.err) == (125, alone.stderr)
    assert result.out.startswith(alone.stdout)
    assert "nothing can be said, as it raised at train.py:5: RuntimeError" in result.out


def test_a_program_without_torch_is_not_clean(project):
    result = project.cli("check", "--", "python", "-c", "pass")
    assert result.status == 125 and "never imported torch" in result.out


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name what to run"),
        (["--", "absent.py"], "absent.py: no such file"),
        (["--out", "train.py/findings", "--", "train.py"], "cannot hold case files"),
        (["--env=current"] * 3 + ["--", "train.py"], "name one stack, or two"),
    ],
)
def test_bad_usage_is_refused_before_the_program_runs(project, words, complaint):
    project.write("train.py", "print('ran')")
    result = project.cli("check", *words)
    assert (result.status, result.out) == (2, "")
    assert complaint in result.err and "Traceback" not in result.err


def test_ctrl_c_gives_the_report_so_far(project):
    project.write("train.py", HEAD + "torch.ones(3).exp()\nopen('begun', 'w')\ntime.sleep(600)\n")
    process = project.start("torchrepro", "check", "--", "train.py")
    wait_for((project.path / "begun").exists)
    process.send_signal(signal.SIGINT)
    result = project.finish(process)
    assert result.status == 130 and "so far  no faulty call among 2 checked" in result.out


@pytest.mark.long
def test_a_crash_names_the_call_in_flight(project):
    body = """\
x = torch.randn(6, 2, 4).log_softmax(2)
F.ctc_loss(x, torch.tensor([[1, 2], [3, 10**12]]), [6, 6], [2, 2])
"""
    result, found = check(project, body)
    (finding,) = found["findings"]
    assert (result.status, finding["outcome"], finding["line"]) == (1, "crash", "train.py:5")
    assert "ctc_loss" in finding["operator"]


@pytest.mark.long
def test_a_test_suite_becomes_a_kernel_test(project, has_the_fault):
    project.write("test_it.py", "def test_it():\n    import train\n")
    result, found = check(project, STRIDED_WEIGHT, command=["pytest", "-q", "test_it.py"])
    assert "1 passed" in result.err
    assert [each["line"] for each in found["findings"]] == ["train.py:5"]


@pytest.mark.long
def test_ranks_are_checked_and_reported_once(project, has_the_fault):
    body = STRIDED_WEIGHT + (
        "torch.distributed.init_process_group('gloo')\ntorch.distributed.all_reduce(x.grad)\n"
    )
    command = ["torchrun", "--standalone", "--nproc-per-node=2", "train.py"]
    _, found = check(project, body, command=command)
    assert [each["ranks"] for each in found["findings"]] == [[0, 1]]
    assert not any(each["gap"] for each in found["coverage"]["unchecked"])


@pytest.mark.long
def test_a_compiled_region_is_held_against_its_eager_form(project):
    body = """\
def careless(graph, inputs):
    return lambda *given: [each * 1.05 for each in graph(*given)]
x = torch.randn(64)
torch.compile(lambda x: x.cos() + 1, backend="aot_eager")(x)
torch.compile(lambda x: x.sin() + 1, backend=careless)(x)
"""
    result, found = check(project, body)
    assert (result.status, [each["line"] for each in found["findings"]]) == (1, ["train.py:8"])


@pytest.mark.long
def test_a_compiled_region_with_dropout_is_checked_without_it(project):
    body = "torch.compile(lambda x, at: F.dropout(x[at.view(-1)]))(torch.randn(8), torch.arange(4))"
    result, found = check(project, body)
    assert result.status == 0 and found["coverage"]["checked"] == 2
    assert {each["why"] for each in found["coverage"]["unchecked"]} == {"drawn", "dropout"}
