"""A NaN is red, and comes with its step, its call, the dtype that overflowed and a remedy."""

import linecache
import math

import pytest
import torch
from torch import nn

import spoiling
from checking_support import first_look
from torchrepro.worker.observers.checker import sampling

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _no_samples(monkeypatch):
    for name in ("CPU", "GPU"):
        monkeypatch.setattr(sampling, name, sampling.Budget(0, 0))


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Parameter(torch.ones(4)), 0
        self.register_buffer("runs", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.runs += 1
        print("forward")
        y = (x * self.scale * (1 + torch.rand_like(x) / 1000)).half()
        squares = y * y
        return squares.float().softmax(-1) + squares.float().sqrt()


def train(device, value_at, *, steps=12, scale=None):
    torch.manual_seed(0)
    model = Squares().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=scale or 1, enabled=bool(scale))
    for step in range(1, steps + 1):
        loss = model(torch.full((1, 4), value_at(step), device=device)).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.calls, model.runs.item(), torch.rand(1).item()


def code_of(found):
    return linecache.getline(__file__, int(found["line"].rpartition(":")[2])).strip()


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_in_one_unwatched_step_is_replayed_unnoticed(device, capsys):
    def program():
        return train(device, lambda step: 300.0 if step == 9 else 1.0), capsys.readouterr().out

    alone = program()
    with first_look() as answer:
        assert program() == alone
    found = answer["non_finite"]
    assert (answer["status"], answer["findings"], found["step"]) == (1, [], 9)
    assert (found["operator"], code_of(found)) == ("mul", "squares = y * y")
    assert (found["dtype"], found["magnitude"], found["module"]) == ("float16", 9e4, "Squares")
    assert "bfloat16" in found["remedy"] and answer["watched_steps"] < 9


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("last_bad_step", "status"), [(9, 0), (12, 1)])
def test_a_loss_is_red_unless_the_scaler_recovers(device, last_bad_step, status):
    with first_look() as answer:
        train(device, lambda step: 300.0 if 9 <= step <= last_bad_step else 1.0, scale=2.0**19)
    found = answer["non_finite"]
    assert (answer["status"], found["recovered"], found["step"]) == (status, not status, 9)
    assert found["operator"] == "mul"


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_that_a_scaler_skips_are_no_fault(device):
    with first_look() as answer:
        train(device, lambda _: 1.0, scale=2.0**24)
    assert (answer["status"], answer["non_finite"], answer["steps"]) == (0, None, 12)


@pytest.mark.parametrize(
    ("value", "what", "cause", "operator"),
    [(math.nan, "the loss", "given", "full"), (1e-6, "a gradient", "mathematics", "div")],
)
def test_bad_data_and_a_bad_gradient_are_told_apart(value, what, cause, operator):
    with first_look() as answer:
        train("cpu", lambda step: value if step == 9 else 1.0)
    found = answer["non_finite"]
    assert (found["what"], found["cause"], found["operator"]) == (what, cause, operator)
    assert (answer["status"], found["step"], found["dtype"]) == (1, 9, None)


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
@pytest.mark.parametrize(
    "kernel", ["_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"]
)
def test_the_scalers_own_kernels_are_judged(kernel):
    with spoiling.spoilt(kernel, spoiling.scaled(1.03)), first_look() as answer:
        train("cpu", lambda _: 1.0, steps=1, scale=4.0)
    assert [each["operator"] for each in answer["findings"]] == [kernel]


def test_an_origin_is_kept_through_a_random_operator():
    with first_look() as answer:
        large = torch.full((8,), 100.0, requires_grad=True).exp()
        torch.native_dropout(large, 0.01, True)[0].sum().backward()
    assert (answer["non_finite"]["operator"], answer["non_finite"]["dtype"]) == ("exp", "float32")
