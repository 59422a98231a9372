"""`with torchrepro.check()`, on sound kernels and on kernels that are spoilt for one test."""

import linecache
import math
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import spoiling
import torchrepro
from checking_support import first_look
from spoiling import spoilt
from torchrepro.worker.observers.checker import sampling
from torchrepro.worker.ops import judging

pytestmark = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


too_large = spoiling.scaled(1.03)


def here():
    return f"test_check_block.py:{sys._getframe(1).f_lineno}"


def train(device="cpu", steps=2, before_step=lambda step: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(1, 4), nn.GELU(), nn.Dropout())
    model.extend([nn.Flatten(), nn.Linear(24, 3)])
    optimizer = torch.optim.AdamW(model.to(device).parameters(), foreach=False)
    losses = []
    for step in range(steps):
        before_step(step)
        x, labels = torch.randn(5, 2, 8, device=device), torch.randint(3, (5,), device=device)
        optimizer.zero_grad()
        y = model(x)
        loss = F.cross_entropy(y, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("device", DEVICES)
def test_a_sound_step_is_clean_and_undisturbed(device, tmp_path):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        alone = train(device)
        with torchrepro.check(tmp_path / "findings") as report:
            checked = train(device)
    assert checked == alone
    assert report.ok and not report.findings and report.coverage["checked"] > 40
    assert {each["why"] for each in report.coverage["unchecked"]} == {"drawn"}
    assert not (tmp_path / "findings").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_backward_kernel_is_named_with_its_forward_line_and_layer(device, tmp_path):
    with spoilt("gelu_backward", too_large, device), torchrepro.check(tmp_path) as report:
        train(device, steps=1)
    (found,) = report.findings
    assert (found["operator"], found["module"]) == ("gelu_backward", "Sequential.2")
    number = int(found["line"].rpartition(":")[2])
    assert linecache.getline(__file__, number).strip() == "y = model(x)" and found["backward"]
    assert (found["outcome"], found["advisory"], report.status) == ("wrong", None, 1)
    assert found["case_fails"] is False  # A new interpreter has the sound kernel.
    assert not list(tmp_path.glob("*.pt"))


@pytest.mark.long
def test_a_wrong_update_in_place_is_named(tmp_path):
    with spoilt("addcdiv_", too_large), torchrepro.check(tmp_path) as report:
        train(steps=1)
    assert [each["operator"] for each in report.findings] == ["addcdiv_"]


def test_a_fault_that_starts_late_is_found_by_every_call():
    now = []

    def from_step_three(result):
        return result * 1.03 if now[-1] >= 2 else result

    with spoilt("gelu", from_step_three), first_look(every_call=True) as report:
        train(steps=4, before_step=now.append)
    assert [(each["operator"], each["step"]) for each in report["findings"]] == [("gelu", 3)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_late_fault_of_a_large_call_is_found_in_a_short_run_with_no_budget(monkeypatch, device):
    for name in ("CPU", "GPU"):
        monkeypatch.setattr(sampling, name, sampling.Budget(0, 0))
    model, step = nn.Sequential(nn.Linear(1, 512), nn.GELU()).to(device), 0

    def from_step_twenty(result):
        return result * 1.03 if 20 <= step < 40 else result

    with spoilt("gelu", from_step_twenty, device), first_look() as report:
        while (step := step + 1) < 40:
            model.zero_grad()
            model(torch.ones(1100, 1, device=device)).sum().backward()
    assert [each["operator"] for each in report["findings"]] == ["gelu"]
    assert report["findings"][0]["step"] == sampling.SWEPT_STEP + 1


def test_a_sample_of_an_update_copies_one_tensor_of_its_lists():
    weights = [torch.randn(8) for _ in range(5)]
    given = (weights, [torch.randn(8) for _ in range(5)])
    add = torch.ops.aten._foreach_add_.List
    for error, outputs in ((0, []), (0.1, ["self3"])):
        pending = judging.before(add, given, {}, random.Random(0))
        assert sum(pending.values()[f"self{at}"] is not weights[at] for at in range(5)) == 1
        add(*given)
        weights[3] += error
        assert [each.output for each in pending.judge(None).faults] == outputs


def test_a_foreach_write_to_a_view_keeps_its_version_and_gradient(tmp_path):
    def program():
        x = torch.ones(2, 2, requires_grad=True)
        view = (x * 1).t()
        torch._foreach_add_([view], [view.flip(0)])
        return view._version, torch.autograd.grad(view.sum(), x)[0].tolist()

    alone = program()
    with torchrepro.check(tmp_path) as report:
        watched = program()
    assert watched == alone and not report.findings


def test_a_long_sum_of_equal_terms_is_no_fault(tmp_path):
    torch.manual_seed(0)
    rows = torch.rand(256).repeat(4000, 1)
    with torchrepro.check(tmp_path) as report:
        rows.t() @ torch.ones(4000, 1)
    assert not report.findings


def test_a_waived_run_is_counted_though_its_call_was_right_before(tmp_path):
    with torchrepro.check(tmp_path, every_call=True) as report:
        for value in (1.0, 11.164, 11.164):
            torch.full((8,), value, dtype=torch.half, requires_grad=True).exp()
    (waived,) = report.coverage["waived"]
    assert (waived["operator"], waived["waiver"], waived["runs"]) == ("exp", "forced_overflow", 2)
    assert report.ok and not report.coverage["unchecked"] and "2 runs of exp" in repr(report)


def test_a_compiled_graph_that_is_three_percent_off_is_named():
    def backend(graph, _):
        return lambda *inputs: [too_large(each) for each in graph(*inputs)]

    x = torch.randn(64, 64).bfloat16()
    with first_look() as report:
        torch.compile(torch.exp, backend=backend)(x)
    assert report["status"] == 1 and len(report["findings"]) == 1


def test_a_write_outside_the_output_is_a_fault():
    memory = torch.randn(16)

    def overruns(result):
        result.data.as_strided((9,), (1,))[-1] = 7
        return result

    with spoilt("tanh_", overruns), first_look() as report:
        memory[:8].tanh_()
    (found,) = report["findings"]
    assert found["operator"] == "tanh_" and "outside" in found["symptom"]


def test_an_overflow_of_the_mathematics_is_placed_and_blames_no_kernel(tmp_path):
    with torchrepro.check(tmp_path) as report:
        weight = torch.full((4,), 100.0, requires_grad=True)
        line, large = here(), weight.exp()
        (large - large).sum().backward()
    found = report.to_json()["non_finite"]
    assert (found["operator"], found["cause"]) == ("exp", "mathematics")
    assert found["line"].endswith(line) and not report.findings


def test_a_kernel_that_makes_nan_is_blamed_for_the_loss():
    with spoilt("gelu", lambda y: y * math.nan), first_look() as report:
        train(steps=1)
    found = report["non_finite"]
    assert (found["operator"], found["cause"], report["status"]) == ("gelu", "kernel", 1)


def test_calls_that_cannot_be_checked_are_never_a_pass(tmp_path):
    count = torch.zeros(1)
    with torch.library._scoped_library("mine", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * count.add_(2), "CPU")
        with torchrepro.check(tmp_path) as report:
            torch.ops.mine.twice(torch.randn(3))
    reasons = {each["operator"]: each["reason"] for each in report.coverage["unchecked"]}
    twice = "it writes to a tensor that is not among its arguments, so it is never run twice"
    assert reasons == {
        "randn": "random, and passed the tests of its support and distribution",
        "twice": twice,
    }
    assert (report.status, report.ok) == (125, False)


def test_a_block_that_raises_keeps_its_error_and_is_not_clean(tmp_path):
    with pytest.raises(KeyError), torchrepro.check(tmp_path) as report:
        raise KeyError(torch.ones(2).sum().item())
    assert report.status == 125 and "KeyError" in repr(report)


def test_steps_leave_the_block_and_torch_is_restored(tmp_path):
    before, begun = (nn.Module._call_impl, torch.autograd.backward), []
    with torchrepro.check(tmp_path, steps=2) as report:
        train(steps=100, before_step=begun.append)
    assert begun == [0, 1, 2] and report.ok
    assert (nn.Module._call_impl, torch.autograd.backward) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_tracing_works_as_it_does_alone(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.GroupNorm(1, 2)), torch.randn(2, 2, 4)
    with torchrepro.check(tmp_path) as report:
        assert torch.equal(torch.jit.trace(model, x)(x + 1), model(x + 1))
        assert torch.equal(torch.jit.trace(lambda y: y / y.size(0), x)(x + 1), (x + 1) / 2)
    assert report.ok
