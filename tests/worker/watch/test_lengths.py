"""Where lengths keep changing, few are checked, and the edges of tiles are among them."""

import pytest
import torch
from torch import nn

import spoiling
from checking_support import first_look
from torchrepro.worker.observers.checker import sampling


class Cache:
    def __init__(self):
        self.rows = torch.ones(2, 4)


class Decoder(nn.Linear):
    def forward(self, x, cache):
        cache.rows = torch.cat([cache.rows, super().forward(x)])
        return cache.rows.tanh().mean(0, keepdim=True)


def decode(tokens):
    model, cache = Decoder(4, 4), Cache()
    with torch.no_grad():
        for _ in range(tokens):
            model(torch.ones(1, 4), cache)


def train(lengths, device="cpu"):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    for length in lengths:
        model(torch.ones(length, 4, device=device)).sum().backward()


@pytest.fixture(autouse=True)
def _no_time_to_spare(monkeypatch):
    for name in ("CPU", "GPU"):
        monkeypatch.setattr(sampling, name, sampling.Budget(0, 0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_backward_pass_is_sampled_too_in_whatever_thread_it_runs(device):
    with first_look() as found:
        train(range(100, 70, -1), device)
    assert found["status"] == 0 and found["coverage"]["checked"] < 70


def test_most_lengths_run_unseen_and_leave_no_gap():
    with first_look() as found:
        decode(300)
    assert found["status"] == 0 and found["coverage"]["checked"] < 60 and found["watched_steps"] < 6


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_a_gradient_that_is_wrong_only_one_past_a_tile_is_found():
    def is_past_a_tile(result, *_):
        return result.dtype == torch.float32 and len(result) % 64 == 1

    spoilt = spoiling.spoilt("tanh_backward", spoiling.scaled(1.03), when=is_past_a_tile)
    with spoilt, first_look() as found:
        train([90, 50, 70, 80, 60, 65, 75])
    assert [(each["operator"], each["step"]) for each in found["findings"]] == [
        ("tanh_backward", 6)
    ]


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_a_short_run_has_a_length_of_each_alignment_checked():
    def is_even(result, *_):
        return result.dtype == torch.float32 and len(result) % 2 == 0

    spoilt = spoiling.spoilt("tanh_backward", spoiling.scaled(1.03), when=is_even)
    with spoilt, first_look() as found:
        train([11, 9, 7, 13, 8])
    assert [each["step"] for each in found["findings"]] == [5]


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fault_that_begins_late_is_found_though_no_length_is_special(device):
    def is_late(result, *_):
        return result.dtype == torch.float32 and len(result) < 960

    spoilt = spoiling.spoilt("tanh_backward", spoiling.scaled(1.03), device, when=is_late)
    with spoilt, first_look() as found:
        train(range(998, 850, -4), device)
    assert [each["step"] for each in found["findings"]] == [sampling.SWEPT_STEP + 1]


def test_calls_that_only_look_alike_are_all_checked():
    """As in a test suite, where no model is called twice."""
    with first_look() as found:
        for length in range(5, 15):
            train([length])
    assert not [each for each in found["coverage"]["unchecked"] if "length" in each["reason"]]
    assert found["watched_steps"] == 10
