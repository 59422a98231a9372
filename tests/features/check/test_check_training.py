"""Gradients that are dropped or stale, and optimizers with the wrong weights or state."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from checking_support import first_look

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def found_in(program, *args):
    with first_look() as answer:
        program(*args)
    assert answer["status"] == bool(answer["findings"]), answer
    return [each["relation"] for each in answer["findings"]]


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


@devices
@pytest.mark.parametrize(
    ("features", "is_cut"),
    [
        (reentrant, True),
        (lambda stem, x: reentrant(lambda x: [stem(x)], x.requires_grad_())[0].tanh(), True),
        (lambda stem, x: reentrant(stem, x.requires_grad_()), False),
        (lambda stem, x: reentrant(stem, x).detach(), False),
        (lambda stem, x: reentrant(stem.requires_grad_(False), x), False),
        (lambda stem, x: reentrant(copy.deepcopy(stem), x), False),
        (lambda stem, x: reentrant(torch.no_grad()(stem.forward), x), False),
        (lambda stem, x: reentrant(lambda x: stem(x).detach(), x), False),
        (lambda stem, x: torch.ones_like(reentrant(stem, x)), False),
        (torch.no_grad()(reentrant), False),
    ],
)
def test_a_checkpoint_must_not_cut_off_a_weight_that_is_trained(device, features, is_cut):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device), torch.randn(3, 4)

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model[1](features(model[0], x.to(device))).sum().backward()
        optimizer.step()

    assert found_in(train) == ["untrained"] * is_cut


def test_a_layer_may_take_its_fused_path_in_only_one_of_a_checkpoints_runs():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x = torch.randn(2, 5, 8, requires_grad=True)
    assert found_in(lambda: reentrant(layer, x).sin().sum().backward()) == []


class Scaled(TorchDispatchMode):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.mul_(self.factor) if func is torch.ops.aten.ones.default else result


@pytest.mark.parametrize(("factor", "found"), [(1.0, []), (1.01, ["recomputed"])])
def test_a_recomputation_may_lack_a_mode_only_if_that_changes_nothing(factor, found):
    def train(x):
        with Scaled(factor):
            y = checkpoint(lambda x: x * torch.ones(4), x, use_reentrant=False)
        y.sum().backward()

    assert found_in(train, torch.randn(4, requires_grad=True)) == found


@devices
@pytest.mark.parametrize(
    ("between", "is_stale"),
    [
        (lambda model, x: x.data.mul_(2), True),
        (lambda model, x: model[2].weight.data.clamp_(-0.01, 0.01), True),
        (lambda model, x: setattr(model[1].weight, "data", -model[1].weight.data), True),
        (lambda model, x: model[2].bias.data.add_(1), False),
        (lambda model, x: x.data.mul_(2).div_(2), False),
        (lambda model, x: x.data.mul_(1 + 3e-7), False),
        (lambda model, x: x.data.mul_(1 + 2e-5), True),
        (lambda model, x: model(x + 1), False),
    ],
)
def test_a_backward_pass_must_read_what_its_forward_pass_saved(device, between, is_stale):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device)

    def train(x):
        for _ in range(3):
            torch.ones((), requires_grad=True).backward()
        loss = model(x).square().sum()
        between(model, x)
        loss.backward()

    assert found_in(train, torch.randn(5, 4, device=device)) == ["stale_saved"] * is_stale


def test_a_hook_may_read_what_has_changed_and_a_formula_may_take_its_shape():
    def train(x):
        y = x * x
        y.register_hook(lambda gradient: print((gradient * y).sum()))
        pooled = nn.functional.max_pool1d(given := y.relu_() + 1, 2)
        given.data.neg_()
        pooled.sum().backward()

    assert found_in(train, torch.randn(1, 4, requires_grad=True)) == []


def steps(*pairs):
    for model, optimizer in pairs:
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()


def trainee():
    model = nn.Linear(4, 4)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


@pytest.mark.parametrize(
    ("copied", "comes_back", "found"),
    [(copy.copy, True, ["shared_state"]), (copy.copy, False, []), (copy.deepcopy, True, [])],
)
def test_two_optimizers_must_not_take_turns_at_one_state(copied, comes_back, found):
    def train(first, second):
        steps(first)
        second[1].load_state_dict(copied(first[1].state_dict()))
        steps(second, first if comes_back else second)

    assert found_in(train, trainee(), trainee()) == found


@pytest.mark.parametrize("assign", [False, True])
def test_an_optimizer_must_have_the_weights_that_the_model_has_now(assign):
    def train():
        model, optimizer = trainee()
        model.load_state_dict(nn.Linear(4, 4).state_dict(), assign=assign)
        steps((model, optimizer))

    assert found_in(train) == ["replaced_weight"] * assign


@pytest.mark.parametrize("is_listed_twice", [False, True])
def test_an_optimizer_may_have_unused_weights_but_none_twice(is_listed_twice):
    def train(model, unused):
        weights = [*unused.parameters(), *[model.bias] * (1 + is_listed_twice)]
        steps((model, torch.optim.SGD(weights, 0.1)))

    assert found_in(train, nn.Linear(4, 4), nn.Linear(4, 4)) == ["updated_twice"] * is_listed_twice


@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_gradient_that_two_weights_share_must_not_be_changed_in_place(is_clipped):
    def train(one, other):
        optimizer = torch.optim.SGD([one, other], 0.1)
        ((one.view(6) + other.view(6)) * torch.arange(6.0)).sum().backward()
        if one.grad.data_ptr() != other.grad.data_ptr():
            pytest.skip("this release gives each its own")
        if is_clipped:
            nn.utils.clip_grad_norm_([one, other], 0.1, foreach=False)
        optimizer.step()

    weights = (nn.Parameter(torch.randn(2, 3)) for _ in range(2))
    assert found_in(train, *weights) == ["shared_gradient"] * is_clipped


@pytest.mark.long
@pytest.mark.parametrize("draws_again", [False, True])
def test_a_compiled_backward_pass_must_have_the_draws_of_its_forward_pass(draws_again):
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = torch.rand_like(x) > 0.1
            return x * ctx.mask

        @staticmethod
        def backward(ctx, upstream):
            return upstream * (torch.rand_like(upstream) > 0.1 if draws_again else ctx.mask)

    def backend(graph, inputs):
        return lambda x: (Masked.apply(x).tanh() / 0.9,)

    torch._dynamo.reset()
    step = torch.compile(lambda x: nn.functional.dropout(x, 0.1).tanh(), backend=backend)
    with first_look() as answer:
        step(torch.randn(64, 64, requires_grad=True))
    assert [each["relation"] for each in answer["findings"]] == ["derivative"] * draws_again


@pytest.mark.long
def test_an_eager_loop_is_held_against_its_own_python():
    def count(checks):
        def goes_on(i):
            checks.add_(1)
            return False

        torch.while_loop(goes_on, lambda i: (i + 1,), (torch.tensor(0),))

    with torch.no_grad():
        found = found_in(count, checks := torch.zeros(()))
    assert found == ["source"] * int(checks != 1)


@pytest.mark.long
def test_an_eager_map_is_not_accused():
    from torch._higher_order_ops import map as mapped

    x = torch.randn(4, 3, requires_grad=True)
    assert found_in(lambda: mapped(lambda row: row.sin(), x).sum().backward()) == []
