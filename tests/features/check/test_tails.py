"""Faults that float64 shares, or in torch's Python, each beside a program just short of it."""

import math

import pytest
import torch
from torch import distributions, nn
from torch.autograd import forward_ad
from torch.nn import functional as F

from checking_support import first_look
from torchrepro.worker.judge import other_derivatives
from torchrepro.worker.judge.oracles.formulas import elementary
from torchrepro.worker.ops import judging

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def answer(found):
    gaps = [each for each in found["coverage"]["unchecked"] if each["gap"]]
    assert not gaps and not found["harmless"]
    return {(each["operator"], each["relation"]) for each in found["findings"]}


def variable(values, device="cpu", dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_lost_gradient_is_named_where_it_stands_in_a_variables_gradient(device):
    with first_look() as found:
        variable([0.5, 40.0], device).sigmoid().sum().backward()
        torch.autograd.grad((-10 * (x := variable([1.0, 4.0], device))).expm1().sum(), x)
        variable([1.0, 1024.0], device).exp2().sum().backward()
        variable([-9.5, 11.0], device, torch.float32).tanh().sum().backward()
        logits = variable([[40.0, 0.0], [1.0, 0.0]], device)
        F.cross_entropy(logits, torch.tensor([0, 0], device=device)).backward()
    names = ("sigmoid", "expm1", "exp2", "tanh", "cross_entropy")
    assert answer(found) == {(each, "lost_gradient") for each in names}


@pytest.mark.parametrize("device", DEVICES)
def test_a_tail_that_nobody_could_miss_is_no_fault(device):
    with first_look() as found:
        variable([0.5, 30.0], device).sigmoid().sum().backward()
        variable([0.5, 40.0], device).sigmoid()
        x = variable([0.5, 40.0], device)
        (x.sigmoid() + x).sum().backward()
        variable([0.5, 40.0], device, torch.float32).sigmoid().sum().backward()
        nn.Parameter(variable([0.5, 40.0], device).detach()).sigmoid().sum().backward()
        variable([0.3, 0.5, 0.1], device).softmax(0).sum().backward()
        variable([0.1], device, torch.float32).clamp(max=0.1).sum().backward()
        variable([1.0, 1025.0], device).exp2().sum().backward()
        variable([0.0, 1.0], device).sqrt().sum().backward()
    assert not answer(found)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
def test_a_confident_classifier_and_saturated_gates_are_sound(dtype):
    torch.manual_seed(0)
    head, cell = nn.Linear(2, 2).to(dtype), nn.LSTMCell(2, 2).to(dtype)
    with torch.no_grad():
        head.weight.copy_(50 * torch.eye(2))
        cell.bias_ih.fill_(45.0)
    with first_look() as found:
        x = torch.eye(2, dtype=dtype, requires_grad=True)
        F.cross_entropy(head(x), torch.arange(2)).backward()
        cell(x)[0].sum().backward()
    assert not answer(found)


@pytest.mark.parametrize("device", DEVICES)
def test_float64_loses_a_result_on_its_way_or_at_an_infinity(device):
    def program(size, end):
        x = torch.tensor([size, 1.0], dtype=torch.float64, device=device)
        ends = torch.tensor([1.0, end], dtype=torch.float64, device=device)
        return x.std(), torch.special.zeta(2.0, ends), x.exp(), (x * math.inf).sin()

    with first_look() as found:
        program(1e150, 1e9)
    assert not answer(found)
    with first_look() as found:
        kept = program(1e200, math.inf)
    assert not (kept[0].isfinite() or kept[1].isfinite().all())
    assert answer(found) == {("std", "lost_result"), ("special_zeta", "lost_result")}


@pytest.mark.long
def test_a_dual_tensors_tangent_is_held_to_the_backward_pass():
    torch.manual_seed(0)
    matrix, direction, given = torch.randn(3, 3, 3, dtype=torch.float64)

    def solve(matrix, is_unit):
        return torch.triangular_solve(given, matrix, unitriangular=is_unit)[0]

    step = solve(matrix + 1e-7 * direction, True) - solve(matrix, True)
    with first_look() as found, forward_ad.dual_level():
        dual = forward_ad.make_dual(matrix, direction)
        (solve(dual, False).relu().softmax(0) @ dual.T).amax(0)
        tangent = forward_ad.unpack_dual(solve(dual, True)).tangent
    is_sound = torch.allclose(tangent, step / 1e-7, atol=1e-4)
    assert answer(found) == (set() if is_sound else {("triangular_solve", "tangent")})


@pytest.mark.parametrize("device", DEVICES)
def test_the_formulas_of_distributions_are_held_to_float64_and_to_what_they_may_give(device):
    def program(rate, logit, concentration, temperature):
        rate, logit, concentration, one = torch.tensor(
            [rate, logit, concentration, 1.0], device=device
        )
        bernoulli, kumaraswamy = distributions.Bernoulli, distributions.Kumaraswamy
        return (
            distributions.Poisson(rate).log_prob(rate),
            distributions.kl_divergence(bernoulli(logits=one), bernoulli(logits=logit)),
            distributions.Geometric(logits=-(logit**2)).entropy(),
            kumaraswamy(concentration, concentration).sample((2000,)),
            F.gumbel_softmax(torch.zeros(64, 8, device=device).half(), temperature),
        )

    torch.manual_seed(0)
    with first_look() as found:
        program(1e4, 2.0, 0.5, 0.01)
    assert not answer(found)
    with first_look() as found:
        kept = program(1e8, 20.0, 0.2, 1e-5)
    assert kept and answer(found) == {
        ("log_prob", "lost_result"),
        ("kl_divergence", "lost_result"),
        ("entropy", "impossible"),
        ("sample", "impossible"),
        ("gumbel_softmax", "needless_nan"),
    }


@pytest.mark.long
def test_a_mode_is_likelier_than_the_quantiles():
    for concentration in (2.0, 1.0, 0.7, 0.5):
        with first_look() as found:
            mode = distributions.Weibull(2.0, concentration).mode
        is_wrong = concentration < 1 and mode > 0
        assert answer(found) == ({("mode", "impossible")} if is_wrong else set())


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.long)]
)
def test_an_autoencoder_and_a_policy_with_masks_are_sound(dtype):
    torch.manual_seed(0)
    layer = nn.Linear(4, 8, dtype=dtype)
    with first_look() as found:
        out = layer(torch.randn(6, 4, dtype=dtype))
        normal = distributions.Normal(out, F.softplus(out))
        prior = distributions.Normal(torch.zeros_like(out), torch.ones_like(out))
        pixels = distributions.Bernoulli(logits=40 * normal.rsample())
        squash = distributions.TanhTransform(cache_size=1)
        squashed = distributions.TransformedDistribution(
            distributions.Normal(30 * out, 1.0), squash
        )
        policy = distributions.Categorical(logits=(30 * out).masked_fill(out < -0.5, -math.inf))
        clamped = distributions.Categorical(probs=policy.probs)
        terms = (
            distributions.kl_divergence(normal, prior),
            distributions.kl_divergence(normal, normal),
            pixels.log_prob(torch.ones_like(out)),
            squashed.log_prob(squashed.rsample()),
            policy.log_prob(policy.sample()) + policy.entropy(),
            clamped.log_prob(torch.zeros(6, dtype=torch.long)),
            pixels.mean + normal.variance + normal.mode,
        )
        sum(each.mean() for each in terms).backward()
    assert not answer(found)


def test_degenerate_distributions_that_only_draw_are_sound():
    zero = torch.zeros(())
    with first_look() as found:
        distributions.Uniform(zero, zero, validate_args=False).sample((100,))
        distributions.Normal(zero, 1e-30).sample((100,))
        distributions.Beta(0.01, 1.0).sample((100,))
    assert not answer(found)


def test_an_exact_run_that_differs_from_the_kernel_near_one_proves_nothing(monkeypatch):
    call = judging.function_call_of(torch.sigmoid, (variable([0.5, 40.0]),), {})
    assert other_derivatives.lost(call, torch.ones(2, dtype=torch.float64), 1)
    monkeypatch.setitem(elementary.OF_EACH, "sigmoid", lambda m, x: m.sigmoid(x / 2))
    assert not other_derivatives.lost(call, torch.ones(2, dtype=torch.float64), 1)


def test_an_oracle_that_fails_leaves_a_gap(monkeypatch):
    monkeypatch.setattr(other_derivatives.finite_differences, "is_smooth", None)
    x = variable([0.0, 1.0])
    with first_look() as found:
        torch.xlogy(x, x).sum().backward()
    assert [e["why"] for e in found["coverage"]["unchecked"] if e["gap"]] == ["judge_failed"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_gradient_is_lost_where_the_data_is_nan(dtype):
    functions = (F.hardtanh, F.relu6, F.relu, torch.max, torch.nan_to_num, torch.nansum)
    with first_look() as found:
        for function in (*functions, lambda x: x.clamp(-1, 1), lambda x: x.where(x > 0, 0)):
            x = variable([math.nan, *range(-15, 16)], dtype=dtype)
            function(x).nan_to_num().sum().backward()
    assert found["status"] == 0, found["findings"]
