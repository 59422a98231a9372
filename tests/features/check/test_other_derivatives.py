"""Gradients through a draw, of second order, and on state that has changed since."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import spoiling
from checking_support import first_look
from torchrepro.worker.judge import finite_differences
from torchrepro.worker.judge.function_call import FunctionCall, upstream_for


def relations(found):
    return {(each["operator"], each["relation"]) for each in found["findings"]}


def test_a_gradient_penalty_and_layers_that_draw_are_sound():
    torch.manual_seed(0)
    layers = [
        nn.Conv1d(2, 4, 3),
        nn.GroupNorm(2, 4),
        nn.RReLU(),
        nn.MaxPool1d(2),
        nn.AlphaDropout(),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 4), nn.ReLU(), nn.Softmax(-1))
    with first_look() as found:
        x = torch.randn(3, 2, 8, requires_grad=True)
        noisy = x + torch.normal(x, 0.1)
        (slope,) = torch.autograd.grad(model(noisy)[:, 0].sum(), x, create_graph=True)
        slope.norm().backward()
        torch.distributions.Gamma(x.exp(), 1.0).rsample().sum().backward()
    assert not found["findings"]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_second_derivative_counts_only_where_the_program_can_take_it(create_graph):
    x = torch.tensor([-800.0, 0.5], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(torch.logaddexp(x, 0 * x).sum(), x, create_graph=True)
    if not torch.autograd.grad(slope.sum(), x)[0].isnan().any():
        pytest.skip("this release has no such fault")
    with first_look() as found:
        torch.autograd.grad(torch.logaddexp(x, 0 * x).sum(), x, create_graph=create_graph)
    assert relations(found) == ({("logaddexp", "second_derivative")} if create_graph else set())


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_a_gradient_through_a_draw_is_held_to_finite_differences():
    torch.manual_seed(0)
    spoilt = spoiling.spoilt("native_dropout_backward", spoiling.scaled(1.01), when=lambda *_: True)
    with spoilt, first_look() as found:
        torch.native_dropout(torch.randn(8, 8, requires_grad=True), 0.5, True)
    assert relations(found) == {("native_dropout", "derivative")}


def test_unpooling_counts_the_gradient_of_a_repeated_index_twice():
    for stride, operators in ((3, []), (1, ["max_unpool1d"])):
        x = torch.tensor([[[0.0, 3, 1, 2, 0, 1]]], requires_grad=True)
        with first_look() as found:
            F.max_unpool1d(*F.max_pool1d(x, 3, stride, return_indices=True), 3, stride)
        assert [each["operator"] for each in found["findings"]] == operators


def test_a_weight_kept_past_autograd_and_a_mask_made_anew_are_named():
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return x * weight

        @staticmethod
        def backward(ctx, g):
            return g * ctx.weight, None

    x, weight = torch.randn(4, 8, requires_grad=True), torch.rand(8)
    with first_look() as found:
        y = Keeps.apply(x, weight)
        weight += 1
        kept = checkpoint(
            lambda y: y * torch.rand(4, 8), y, use_reentrant=False, preserve_rng_state=False
        )
        kept.sum().backward()
    assert relations(found) == {("Keeps", "stale_argument"), ("rand", "recomputed")}


def test_a_first_norm_with_wide_weights_and_a_narrow_input_is_sound():
    with first_look() as found, torch.autocast("cpu", torch.bfloat16):
        nn.LayerNorm(8)(torch.randn(4, 8).bfloat16()).float().square().sum().backward()
    assert found["status"] == 0


@pytest.mark.parametrize("margin", [25.0, 90.0])
def test_finite_differences_say_nothing_of_a_loss_that_has_sunk_into_rounding(margin):
    labels = torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(40)
    with first_look() as found:
        logits = nn.Parameter(margin * (2 * labels - 1))
        F.binary_cross_entropy_with_logits(logits, labels).backward()
    assert not found["findings"]


@pytest.mark.parametrize(("size", "slope"), [(1e-12, 1.0), (1.0, 1e-6)])
def test_small_values_and_derivatives_are_still_held_to_finite_differences(size, slope):
    def wrong(factor):
        x = size * torch.linspace(1, 2, 16, dtype=torch.float64)

        def scaled(x):
            return slope * (x.detach() + factor * (x - x.detach()))

        before = FunctionCall(scaled, (x,), {}, {"x": x}, None, ("x",), draw_upstream=upstream_for)
        return finite_differences.wrong_gradients(before, before.run())

    assert wrong(1.1) and not wrong(1.0)
