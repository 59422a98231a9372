"""`torchrepro shrink`: the search, its edges, and the ways round."""

import json
import shlex
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from support import cell
from torchrepro.shared import reduce
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.workarounds import Workaround
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.same_failure import Sameness, same_failure
from torchrepro.worker.observers.changed_calls import CallChanger
from torchrepro.worker.ops import descriptions, reducing

ONE_MODE = ("--mode", "cpu-onednn")
PLANTED = """
@case()
def planted(make, *, rows: int = 900, shape=(6, 40), rate: float = 0.5, on: bool = True):
    x = make.randn(4)

    def step():
        if not make.is_reference and shape[1] < 8:
            raise ValueError("too narrow")
        if not make.is_reference and rows > 64:
            raise RuntimeError(f"refused {rows} rows")
        return {"y": x * 2}

    return step
"""


@given(st.integers(1, 10**9), st.integers(0, 10**9))
def test_the_search_finds_any_edge_in_few_runs(edge, above):
    tried = set()

    def fails(arguments):
        tried.add(tuple(arguments.values()))
        return arguments["n"] >= edge

    assert reduce.smallest({"n": edge + above, "m": 70}, fails) == {"n": edge, "m": 1}
    assert len(tried) <= 2 * edge.bit_length() + 6


@given(st.integers(1, 5000), st.integers(1, 8))
def test_the_result_fails_and_no_number_in_it_fails_at_one_less(area, multiple):
    def fails(arguments):
        return arguments["h"] * arguments["w"] >= area and arguments["w"] % multiple == 0

    found = reduce.smallest({"h": 100, "w": 840}, fails)
    assert fails(found)
    assert not any(fails({**found, k: v - 1}) for k, v in found.items() if v > 1)


def test_only_garbage_in_the_same_output_may_change_its_signature():
    def wrong(signature):
        return cell(outcome="wrong", signature=signature)

    nan = wrong("y has NaN")
    assert same_failure(nan, wrong("y off by 1e2 or more"))
    assert same_failure(nan, wrong("y off by 1e0"))
    assert not same_failure(nan, wrong("y off by 1e-1"))
    assert not same_failure(nan, wrong("grad_x has NaN"))
    assert not same_failure(cell(), cell())


@pytest.mark.parametrize(
    ("outcome", "signature", "most"),
    [
        ("wrong", "y off by 1e-1", Sameness.SAME),
        ("wrong", "y off by 1e-2", Sameness.SIMILAR),
        ("wrong", "grad_x off by 1e-1", Sameness.SIMILAR),
        ("wrong", "y off by 1e-3", Sameness.RELATED),
        ("crash", "SIGSEGV", Sameness.RELATED),
        ("error", "RuntimeError: no", Sameness.NONE),
        ("pass", None, Sameness.NONE),
    ],
)
def test_each_degree_of_sameness_refuses_what_lies_just_past_it(outcome, signature, most):
    first = cell(outcome="wrong", signature="y off by 1e-1")
    other = cell(outcome=outcome, signature=signature)
    assert max(each for each in Sameness if same_failure(first, other, each)) is most


@given(st.integers(0, 40), st.integers(1, 40), st.integers(0, 40))
def test_a_range_is_trimmed_to_the_stretch_that_fails(before, length, after):
    faulty, crash = range(before, before + length), cell(outcome="crash", signature="SIGSEGV")

    def run(stretch):
        return crash if set(faulty) <= set(stretch) else cell()

    reducer = reduce.Reducer(range(faulty.stop + after), crash, run, Sameness.SAME, 60)
    reduce.trim_ends(reducer)
    assert reducer.best == faulty and reducer.is_complete


@pytest.mark.parametrize(
    ("outcome", "advice"),
    [
        (Outcome.ERROR, ("channels_last copies of its inputs", "the batch in 2 parts")),
        (Outcome.WRONG, ("channels_last copies of its inputs",)),
    ],
)
def test_a_single_call_gets_the_workarounds_of_a_case(outcome, advice):
    def judge(call, _):
        x = call.tensors["input"]
        return Judgement(outcome if x.shape[0] > 4 and x.is_contiguous() else Outcome.PASS)

    x, weight = torch.ones(8, 2, 3, 3), torch.ones(8, 2, 1, 1)
    found = reducing.investigate(descriptions.describe(F.conv2d, (x, weight), {}), judge=judge)
    assert found.workarounds == advice


def test_sizes_double_back_to_where_they_started():
    start = {"n": 20, "shape": [1, 6], "rate": 0.5}
    steps = reduce.doublings({**start, "n": 3, "shape": [1, 1]}, start)
    assert [(each["n"], each["shape"]) for each in steps] == [(6, [1, 2]), (12, [1, 4])]


def test_it_keeps_the_signature_and_names_each_edge(project):
    path = project.case(PLANTED)
    result = project.cli("shrink", path, *ONE_MODE, "--json", "--no-ways")
    found = json.loads(result.out)
    assert result.status == 0
    assert found["arguments"] == {"rows": 65, "shape": [1, 8], "rate": 0.5, "on": True}
    assert [each["summary"] for each in found["edges"]] == [
        "fails from 65; 64 passes",
        "fails at 1 too",
        "fails from 8; 7 fails another way: ValueError: too narrow",
    ]
    assert shlex.split(found["export"])[-2:] == ["--set", "rows=65,shape=[1,8]"]


def test_the_suggested_commands_stay_on_the_stack_that_was_named(project):
    project.write("my python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n').chmod(0o755)
    project.write(
        "train.py", "import torch\ntorch.conv1d(torch.ones(1, 2, 4), torch.ones(1, 3, 1))"
    )
    python = "--python=./my python"
    said = project.cli("capture", "--out", "case_it.py", python, "--", "train.py").err
    shrink = shlex.split(said.rpartition("torchrepro")[2])
    assert shrink[0] == "shrink" and python in shrink
    found = json.loads(project.cli(*shrink, "--json", "--no-ways", "--seconds=0.01").out)
    assert python in shlex.split(found["export"])


def test_the_suggested_export_keeps_the_time_limit_under_which_it_failed(project):
    words = ["--timeout=60", "--seconds=1e-9", "--no-ways", "--json"]
    result = project.cli("shrink", project.case(PLANTED), *ONE_MODE, *words)
    assert "--timeout=60.0" in shlex.split(json.loads(result.out)["export"])


def test_out_of_time_it_claims_no_edge(project):
    result = project.cli("shrink", project.case(PLANTED), *ONE_MODE, "--seconds", 1e-9, "--no-ways")
    assert "Time ran out" in result.out and "its edge was not found" in result.out
    assert "passes" not in result.out


def test_it_says_which_ways_fail_and_leaves_out_those_that_change_nothing(project):
    source = """
    @case()
    def overflow(make):
        x = make.tensor(torch.full((2, 1, 4), 200.0), torch.float16)
        weight = make.tensor(torch.full((1, 1, 4), 200.0), torch.float16)

        def step():
            assert make.is_reference or torch.backends.mkldnn.enabled, "needs oneDNN"
            return {"y": F.conv1d(x.transpose(0, 1).contiguous().transpose(0, 1), weight) / 8}

        return step
    """
    result = project.cli("shrink", project.case(source), *ONE_MODE, "--json")
    ways = {each["name"]: each["summary"] for each in json.loads(result.out)["ways"]}
    assert ways["oneDNN off"] == "fails another way: AssertionError: needs oneDNN"
    assert ways["the batch in 2 parts"] == "fails in the same way"
    assert not {"channels_last inputs", "math attention"} & ways.keys()


def test_math_attention_is_a_way_round_a_missing_derivative(project):
    result = project.cli("shrink", "sdpa_double_backward", *ONE_MODE, "--seconds", 1e-9)
    (line,) = [each for each in result.out.splitlines() if "math attention" in each]
    assert "works" in line and "a step" in line


@pytest.mark.parametrize(
    "workaround",
    ["CONTIGUOUS", "CHANNELS_LAST", "FLOAT32", "FLOAT64", "MATH_ATTENTION", "TWO_PARTS"],
)
def test_a_workaround_changes_no_value(workaround, tmp_path):
    def work():
        torch.manual_seed(0)
        x = torch.randn(3, 6, 4, 6).transpose(1, 2).requires_grad_()
        statistics = torch.zeros(8)[::2], torch.ones(8)[::2]
        y = F.batch_norm(nn.Conv2d(4, 4, 3)(x), *statistics, training=True)
        y = F.grid_sample(F.max_pool2d(y, 2), torch.rand(3, 2, 4, 2), align_corners=True)
        y = F.scaled_dot_product_attention(y, y, y, attn_mask=torch.randn(3, 1, 2, 2))
        y, (h, _) = nn.LSTM(4, 4)(F.layer_norm(y, [4]).flatten(1, 2).transpose(0, 1))
        narrow = F.avg_pool1d(y.detach().bfloat16(), 2).float().round(decimals=1)
        return [y, h, narrow, *statistics, *torch.autograd.grad(y.square().sum(), x)]

    right, marker = work(), tmp_path / "taken"
    with CallChanger(Workaround[workaround], marker).changing():
        torch.testing.assert_close(work(), right, rtol=1e-3, atol=1e-4)
    assert marker.exists()


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["case_mine.py"], 125, "does not fail"),
        (["case_mine.py::plante"], 2, "did you mean 'planted'"),
        (["no_such_case"], 2, "unknown case"),
    ],
)
def test_with_nothing_to_shrink_it_says_why(project, words, status, complaint):
    project.case(PLANTED.replace("900", "9"))
    result = project.cli("shrink", *words, *ONE_MODE)
    assert (result.status, result.out) == (status, "")
    assert complaint in result.err


@pytest.mark.long
def test_a_crash_is_exported_at_a_size_at_which_its_script_crashes_too(project):
    source = """
    @case()
    def planted(make, *, rows: int = 40):
        x, edge = make.randn(1), 5 if "case_mine" in __file__ else 9
        return lambda: {"y": x} if rows < edge else ctypes.string_at(0)
    """
    path = project.case(source)
    result = project.cli("shrink", path, *ONE_MODE, "--json", "--no-ways")
    found = json.loads(result.out)
    assert found["arguments"] == {"rows": 5} and found["export"].endswith("--set rows=10")
    assert "does not fail as a script" in result.err
    assert project.cli("export", path, *ONE_MODE, "--shrink").status == 0
    assert "rows = 10" in (project.path / "repro_planted.py").read_text()


@pytest.mark.long
def test_half_grid_sample_fails_from_182_and_float32_is_the_way_round(project):
    result = project.cli("shrink", "grid_sample_half", *ONE_MODE)
    if result.status == 125:
        pytest.skip("this torch does not have the bug")
    assert "fails from 182; 181 passes" in result.out
    assert any("float32" in line and "works" in line for line in result.out.splitlines())


@pytest.mark.gpu
def test_cudnn_grid_sample_fails_from_65536(project):
    result = project.cli("shrink", "grid_sample_large_batch", "--mode", "cuda-cudnn-default")
    assert "fails from 65,536; 65,535 passes" in result.out
    for way in ("cuDNN off", "the batch in 2 parts"):
        assert any(way in line and "works" in line for line in result.out.splitlines())
