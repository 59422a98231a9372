"""A compiled function against its own Python. Each fault here is one that torch really has."""

import collections
import dataclasses
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from checking_support import first_look
from torchrepro.worker.observers.checker import objects

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
eager = functools.partial(torch.compile, backend="eager")
calls = 0

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


def only_finding(answer):
    assert len(answer["findings"]) == 1, (answer["findings"], answer["coverage"]["unchecked"])
    (found,) = answer["findings"]
    assert found["operator"] == "torch.compile" and "test_check_sources.py" in found["line"]
    return found["relation"], found["detail"]


def fallbacks(answer):
    assert answer["findings"] == []
    rows = answer["coverage"]["unchecked"]
    return [each["reason"] for each in rows if each["why"] == "graphs_only"]


def unguarded(function):
    """The compiler takes its first result for good, as it does behind a guard that is missing."""
    return torch.compiler.assume_constant_result(function)


@pytest.mark.parametrize("device", DEVICES)
def test_a_hook_that_is_added_after_the_first_call_is_missed(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    fast, x = eager(lambda x: model(x)), torch.randn(3, 4, device=device)
    with first_look() as answer, torch.no_grad():
        for step in range(12):
            if step == 2:
                model[0].register_forward_hook(lambda *given: given[-1] * 1.01)
            fast(x)
    relation, detail = only_finding(answer)
    assert relation == "source" and detail.startswith("result off by")


def test_a_stale_value_is_found_in_a_late_call_too():
    settings = {"scale": 2.0}
    scale = unguarded(lambda: settings["scale"])
    fast, x = eager(lambda x: x * scale()), torch.randn(3)
    with first_look() as answer:
        for step in range(40):
            settings["scale"] = 2.0 + (step > 30)
            fast(x)
    assert only_finding(answer)[0] == "source"


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (lambda state: state.log.append(1), "len(state.log) is 1, and in eager 2"),
        (
            lambda state: setattr(state, "count", state.count + 1),
            "state.count is 1, and in eager 2",
        ),
        (lambda state: state.total.add_(1), "state.total off by"),
    ],
)
def test_a_side_effect_that_is_dropped_is_named(effect, words):
    state = types.SimpleNamespace(log=[], count=0, total=torch.zeros(2))

    @unguarded
    def act():
        effect(state)

    @eager
    def step(x):
        act()
        return x + 1

    with first_look() as answer:
        step(torch.ones(2)), step(torch.ones(2))
    assert only_finding(answer)[1].startswith(words)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_gradient_is_held_to_the_sources_across_a_graph_break(device, factor):
    settings = {"scale": 1.0}
    scale, layer = unguarded(lambda: settings["scale"]), nn.Linear(4, 4).to(device)

    @eager
    def loss_of(x):
        hidden = layer(x).tanh()
        torch._dynamo.graph_break()
        scaled = hidden * scale()
        return hidden, (scaled + (hidden - scaled).detach()).square().sum()

    with first_look() as answer:
        for settings["scale"] in (1.0, factor):
            hidden, loss = loss_of(torch.randn(3, 4, device=device, requires_grad=True).exp())
            (loss + hidden.sum()).backward()
    if factor == 1:
        assert answer["findings"] == []
    else:
        assert only_finding(answer)[1].startswith("the gradient of")


@pytest.mark.parametrize("is_used_inside", [False, True])
def test_a_hook_on_a_result_must_see_all_of_its_gradient(is_used_inside):
    layer = nn.Linear(4, 4)

    @torch.compile(backend="aot_eager")
    def forward(x):
        features = layer(x).tanh()
        return features, (features if is_used_inside else layer(x)).square().mean()

    with first_look() as answer:
        features, loss = forward(torch.randn(3, 4))
        features.retain_grad()
        (loss + features.mean()).backward()
    assert [each["relation"] for each in answer["findings"]] == ["hook"] * is_used_inside


def test_a_backward_hook_that_only_records_must_run_too():
    layer, norms = nn.Linear(4, 4), []
    fast, x = eager(lambda x: layer(x).tanh()), torch.randn(3, 4, requires_grad=True)
    with first_look() as answer:
        fast(x).sum().backward()
        layer.register_full_backward_hook(lambda *given: norms.append(given[-1][0].norm()))
        fast(x).sum().backward()
    assert only_finding(answer)[1].startswith("the backward pass does not set norms[0]")


def test_a_result_that_is_not_used_must_not_spoil_a_gradient():
    x = torch.ones(3, requires_grad=True)
    with first_look() as answer:
        both = torch.compile(lambda x: (x * 2, (x - 1).log()), backend="aot_eager")
        both(x)[0].sum().backward()
    assert only_finding(answer)[1].startswith("the gradient of x has NaN")


@pytest.mark.parametrize("writes", [False, True])
def test_results_that_share_memory_are_a_fault_once_one_is_written(writes):
    def merging(graph, _):
        return lambda *given: [graph(*given)[0]] * 2

    with first_look() as answer:
        first, second = torch.compile(lambda x: (x + 1, x + 1), backend=merging)(torch.ones(2))
        (first.mul_ if writes else first.mul)(second + 1)
    expected = ["result[0] and result[1] share memory, unlike in eager"] * writes
    assert [each["detail"] for each in answer["findings"]] == expected


@torch.library.custom_op("sources::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.mark.long
def test_the_source_is_followed_into_a_custom_operator_and_a_loop():
    settings = {"rounds": 2}
    rounds = unguarded(lambda: settings["rounds"])

    @eager
    def step(x):
        double_(x := x + 1)
        end, start = rounds(), torch.tensor(0)
        return torch.while_loop(lambda i, _: i < end, lambda i, x: (i + 1, x * 2), (start, x))[1]

    with first_look() as answer:
        for settings["rounds"] in (2, 3):
            step(torch.ones(2))
    assert only_finding(answer)[1].startswith("result off by")


def without_casts(graph, _):
    for node in graph.graph.find_nodes(op="call_method", target="bfloat16"):
        node.target = "float"
    graph.recompile()
    return graph


@pytest.mark.parametrize("backend", ["eager", without_casts])
def test_a_cast_that_the_source_asks_for_is_kept(backend):
    with first_look() as answer:
        torch.compile(lambda x: x.bfloat16().float() * 3, backend=backend)(torch.randn(64))
    expected = [] if backend == "eager" else ["dropped_cast"]
    assert [each["relation"] for each in answer["findings"]] == expected


@dataclasses.dataclass
class Counts:
    __slots__ = ("seen",)
    seen: int


class Busy(nn.Module):
    instances = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.recent, self.counts = collections.deque(maxlen=2), Counts(0)
        self.cache, self.sizes, self.pair = {}, set(), (torch.zeros(2), np.ones(2))

    def forward(self, x):
        global calls
        calls += 1
        Busy.instances += 1
        self.counts.seen += 1
        self.recent.append(x.sum())
        self.sizes.add(len(self.cache))
        self.cache[len(self.cache)] = x.mul_(2).clone()
        self.pair[0].add_(random.random())
        print("forward")
        y = checkpoint(torch.tanh, self.layers(x), use_reentrant=False)
        return y * torch.from_numpy(self.pair[1]).sum().float()


def trained(device):
    global calls
    calls = Busy.instances = 0
    torch._dynamo.reset(), torch.manual_seed(0), random.seed(0)
    model, fired = Busy().to(device), []
    model.layers[0].weight.register_hook(lambda _: fired.append("weight"))
    model.layers[0].register_forward_hook(lambda *_: fired.append("layer"))
    fast, optimizer = eager(model), torch.optim.Adam(model.parameters())
    update = eager(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        fast(torch.randn(8, 4, device=device)).sum().backward()
        update()
    tensors = [*model.state_dict().values(), *model.cache.values(), *model.recent, model.pair[0]]
    counts = (calls, Busy.instances, model.counts.seen, model.sizes, fired, random.random())
    return [each.tolist() for each in tensors], counts, torch.rand(1, device=device).item()


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_no_side_effect_happens_twice(device, capsys):
    alone = trained(device), capsys.readouterr().out
    with first_look() as answer:
        watched = trained(device), capsys.readouterr().out
    assert watched == alone and not answer["findings"]
    rows = answer["coverage"]["unchecked"]
    assert [each for each in rows if each["why"] == "graphs_only"] == []


def test_what_cannot_be_undone_is_not_run_again(tmp_path):
    numbers, array, path = itertools.count(), np.zeros(1), tmp_path / "log"

    def write():
        with open(path, "a") as file:
            file.write("x")

    @functools.cache
    def cached(_):
        cached.fills = getattr(cached, "fills", 0) + 1

    effects = {
        "uses an object of type count": lambda: next(numbers),
        "calls open": write,
        "writes to a NumPy array": lambda: array.__iadd__(1),
        "fills a cache": lambda: cached(1),
        "uses an object of type RandomState": lambda: np.random.rand(),
    }
    np.random.seed(0)
    cached(0)
    for words, effect in effects.items():
        uncompiled = torch.compiler.disable(effect)
        with first_look() as answer:
            eager(lambda x: (uncompiled(), x + 1)[1])(torch.ones(2))  # noqa: B023
        assert fallbacks(answer) == [f"its Python {words}, so only its graphs were checked"]
    assert (next(numbers), array[0], path.read_text(), cached.fills) == (1, 1, "x", 2)
    assert np.random.rand() == np.random.RandomState(0).rand(2)[1]


def test_another_thread_reaches_what_a_tripwire_stands_for():
    wire, seen = objects.tripwire(iter("ab"), lambda: 1 / 0), []
    thread = threading.Thread(target=lambda: seen.extend(wire))
    thread.start(), thread.join()
    assert seen == ["a", "b"]
    with pytest.raises(ZeroDivisionError):
        next(wire)


def test_what_the_source_leaves_open_is_not_accused():
    def leaves_open(x):
        spare = torch.empty(64)
        spare[:2] = x
        return spare, torch.rand(2) + x, x + torch.compiler.is_compiling()

    def other_draws(graph, _):
        return lambda *given: (torch.rand(1), graph(*given))[1]

    with first_look() as answer:
        torch.compile(leaves_open, backend=other_draws)(torch.ones(2))
    assert answer["findings"] == []


def test_a_checkpoint_with_pooling_and_dropout_is_kept_for_a_check_without_dropout():
    block = nn.Sequential(nn.MaxPool2d(2), nn.Dropout())
    with first_look() as answer:
        eager(lambda x: checkpoint(block, x, use_reentrant=False))(torch.ones(1, 4, 4))
    rows = answer["coverage"]["unchecked"]
    assert sorted(each["why"] for each in rows) == ["dropout", "unfinished"]


def test_a_compiled_backward_pass_can_still_be_retained():
    fast = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).forward, backend="aot_eager")
    with first_look() as answer:
        loss = torch.compile(lambda x: fast(x).exp().sum(), backend="aot_eager")(torch.ones(2, 4))
        loss.backward(retain_graph=True), loss.backward()
    assert answer["status"] == 0


@pytest.mark.long
def test_the_zeros_of_an_encoders_fast_path_are_not_accused():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, True], [False, False]])
    encode = torch.compiler.disable(lambda x: model(x, src_key_padding_mask=padding))
    with first_look() as answer, torch.no_grad():
        eager(lambda x: encode(x * 2))(torch.randn(2, 2, 8))
    assert answer["findings"] == []


@pytest.mark.long
def test_large_weights_are_shared_until_the_source_writes_to_them():
    weight = nn.Parameter(torch.zeros(1 << 23), requires_grad=False)
    with first_look() as answer:
        eager(lambda: weight[:4].add_(1) * 2)()
    assert weight[:5].tolist() == [1, 1, 1, 1, 0] and not answer["findings"]
    assert "graphs_only" not in [each["why"] for each in answer["coverage"]["unchecked"]]


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 0.5 if func is torch.add else result


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("later", [1.0, 1.01])
def test_a_subclass_that_overrides_only_functions_is_held_to_the_source(device, later):
    settings, layer = {"scale": 1.0}, nn.Linear(4, 4).to(device)
    scale = unguarded(lambda: settings["scale"])
    fast = eager(lambda x: layer(x).t().relu() * scale())
    x = torch.randn(3, 4, device=device, requires_grad=True)
    with first_look() as answer:
        for settings["scale"] in (1.0, later):
            fast(x.as_subclass(Tagged)).sum().backward()
    assert only_finding(answer)[0] == "source" if later != 1 else fallbacks(answer) == []


def test_an_override_is_named_if_the_compiler_applies_it_twice():
    x, fast = torch.randn(4).as_subclass(Halving), eager(lambda x: torch.add(x, x))
    with first_look() as answer:
        result = fast(x)
    assert len(answer["findings"]) == (not torch.equal(result, x))
