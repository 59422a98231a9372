"""`torch.func`, `flex_attention` and exported programs, against their plain equivalents."""

from unittest.mock import Mock

import pytest
import torch
from torch import func, nn
from torch.nn.attention import flex_attention as flex

from checking_support import first_look
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subjects.function import FunctionSubject

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHIFT = torch.ones(4)
"""A global is met only once its function has begun."""

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def findings(answer):
    assert all("test_check_transforms.py" in each["line"] for each in answer["findings"])
    return [(each["operator"], each["relation"]) for each in answer["findings"]]


def left(answer, *names):
    rows = answer["coverage"]["unchecked"]
    return [each for each in rows if each["gap"] or each["operator"] in names]


@pytest.mark.parametrize("device", DEVICES)
def test_sound_transforms_are_each_checked(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(device)
    weights, x = dict(model.named_parameters()), torch.randn(40, 4, device=device)

    def loss(weights, x):
        y = func.functional_call(model, weights, (x,))
        return y.square().sum(), y

    with first_look() as answer:
        func.vmap(func.grad(loss, has_aux=True), (None, 0))(weights, x)
        func.vmap(model, 1, -1)(x[:3].T).sum().backward()
        func.grad_and_value(loss, (0, 1), has_aux=True)(weights, x)
        func.jacrev(model)(x[0])
        func.jvp(model, (x,), (x.cos(),))
        func.hessian(lambda x: model(x).pow(3).sum())(x[0])
    assert findings(answer) == [] and left(answer, "vmap", "grad", "jvp", "jacrev") == []


@pytest.mark.long
def test_a_compiled_transform_is_traced_as_it_is_alone():
    with first_look() as answer:
        jacobian = func.jacrev(lambda x: x.sin().sum(0))
        torch.compile(jacobian, backend="aot_eager", fullgraph=True)(torch.randn(3, 4))
    assert findings(answer) == [] and left(answer, "torch.compile") == []


def cube(error):
    class Cube(torch.autograd.Function):
        forward = staticmethod(lambda x: x**3)
        backward = staticmethod(lambda ctx, upstream: 3 * ctx.saved_tensors[0] ** 2 * upstream)
        jvp = staticmethod(lambda ctx, step: 3 * error * ctx.saved_tensors[0] ** 2 * step)
        vmap = staticmethod(lambda _, axes, x: (x**3 * error, axes[0]))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

    return lambda x: Cube.apply(x)


@pytest.mark.parametrize("error", [1.0, 1.001])
@pytest.mark.parametrize("rows", [3, 100])
def test_a_wrong_rule_of_a_transform_is_named(error, rows):
    x, function = torch.randn(rows, 4), cube(error)
    with first_look() as answer:
        func.vmap(function)(x)
        func.jvp(lambda x: function(x) + SHIFT, (x,), (x.cos(),))
    assert findings(answer) == [("vmap", "plain_form"), ("jvp", "plain_form")] * (error != 1)


def attended(device, dtype, attend, mask=None):
    torch._dynamo.reset()
    made = {"device": device, "dtype": dtype, "requires_grad": device == "cuda"}
    query, key, value = (torch.randn(2, heads, 160, 16, **made) for heads in (4, 2, 2))
    bias, lengths = torch.randn(4, 160, device=device), torch.tensor([160, 100], device=device)
    mask = mask or flex.create_block_mask(
        lambda b, h, i, j: (i >= j) & (i < lengths[b]), 2, None, 160, 160, device
    )
    with first_look() as answer:
        attend(query, key, value, lambda s, b, h, i, j: s + bias[h][j], mask, enable_gqa=True)
    return answer


@pytest.mark.parametrize("device", DEVICES)
def test_eager_flex_attention_is_held_to_its_formula_and_its_blocks(device):
    answer = attended(device, torch.float32, flex.flex_attention)
    assert findings(answer) == [] and left(answer) == []
    counts = torch.ones(1, 1, 2, dtype=torch.int32, device=device)
    lists = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32, device=device)
    diagonal = flex.BlockMask.from_kv_blocks(counts, lists, seq_lengths=(160, 160))
    # The eager form reads only `mask_mod`, and so attends to blocks that are not listed.
    assert findings(attended(device, torch.float32, flex.flex_attention, diagonal))


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compiled_flex_attention_has_no_gap(device, dtype):
    answer = attended(device, dtype, torch.compile(flex.flex_attention))
    assert findings(answer) == [] and left(answer) == []


@pytest.mark.parametrize("later", [0, 4])
def test_compiled_flex_attention_is_held_to_its_mask_as_that_is_now(later):
    torch._dynamo.reset()
    settings, given = {"reach": 0}, torch.randn(3, 1, 1, 16, 8).unbind()
    reach = torch.compiler.assume_constant_result(lambda: settings["reach"])
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i + reach(), None, None, 16, 16, "cpu")
    attend = torch.compile(flex.flex_attention, backend="eager")
    with first_look() as answer:
        for settings["reach"] in (0, later):
            attend(*given, block_mask=mask)
    assert findings(answer) == [("torch.compile", "source")] * bool(later)


def test_no_source_is_run_whose_scores_would_not_fit_in_memory(monkeypatch):
    monkeypatch.setattr(placing, "fits", lambda elements, _: elements < 64 * 64)
    torch._dynamo.reset()
    with first_look() as answer:
        torch.compile(flex.flex_attention, backend="eager")(*torch.randn(3, 1, 1, 64, 8))
    assert any("more keys than fit" in e["reason"] for e in answer["coverage"]["unchecked"])


class Branching(nn.Module):
    """A trace keeps the first branch, since it sees no real tensor."""

    def __init__(self, other):
        super().__init__()
        self.layer, self.other = nn.Linear(4, 4), other

    def forward(self, x):
        return self.layer(x) * (self.other if type(x) is torch.Tensor else 1.0)


@pytest.mark.parametrize("other", [1.0, 1.001])
def test_an_exported_program_is_held_against_its_module(other):
    x = torch.randn(3, 4)
    with first_look() as answer:
        torch.export.export(Branching(other), (x,)).module()(x).sum().backward()
    assert findings(answer) == [("torch.export", "module")] * (other != 1)
    assert left(answer, "torch.export") == []


@pytest.mark.long
def test_a_module_that_has_changed_since_its_export_stands_for_nothing():
    model, x = Branching(1.0), torch.randn(3, 4)
    with first_look() as answer:
        exported = torch.export.export(model, (x,)).module()
        model.other = 2.0
        exported(x)
    assert findings(answer) == [] and len(left(answer, "torch.export")) == 1


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_a_package_is_held_against_its_module_and_is_else_a_gap(device, tmp_path):
    model, x = Branching(1.001).to(device), torch.randn(3, 4, device=device)
    with first_look() as answer:
        exported = torch.export.export(model, (x,))
        path = torch._inductor.aoti_compile_and_package(exported, package_path=f"{tmp_path}/a.pt2")
        torch._inductor.aoti_load_package(path)(x)
    assert findings(answer) == [("AOTInductor", "module")] and left(answer) == [], left(answer)
    with first_look() as answer:
        torch._inductor.aoti_load_package(path)(x)
    assert [each["operator"] for each in left(answer)] == ["AOTInductor"]


class Counting(nn.Module):
    """A trace adds 1, whatever `step` is."""

    def __init__(self, step, start):
        super().__init__()
        self.step = step
        self.register_buffer("count", torch.full((16,), start))

    def forward(self, x):
        result = x * self.count
        self.count.add_(self.step if type(x) is torch.Tensor else 1)
        return result


@pytest.mark.long
@pytest.mark.parametrize(("step", "start"), [(1, 1.0), (2, 1.0), (1, 0.1)])
def test_a_packages_counts_are_followed_from_call_to_call(step, start, tmp_path):
    model, x = Counting(step, start), torch.randn(16)
    with first_look() as answer:
        exported = torch.export.export(model, (x,))
        path = torch._inductor.aoti_compile_and_package(exported, package_path=f"{tmp_path}/a.pt2")
        served = torch._inductor.aoti_load_package(path)
        results = [served(x) for _ in range(3)]
    assert torch.allclose(results[-1], x * (start + 2)) and model.count[0] == start
    assert findings(answer) == [("AOTInductor", "module")] * (step != 1)
    assert len(left(answer)) == (start != 1), left(answer)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("error", [1.0, 1.0003])
def test_a_compiled_product_is_not_allowed_the_tf32_of_an_rnn(device, error):
    def backend(graph, _):
        return lambda *args: [each * error for each in graph(*args)]

    torch._dynamo.reset()
    model, x = nn.Linear(64, 64).to(device), torch.randn(8, 64, device=device)
    with first_look() as answer:
        torch.compile(model, backend=backend)(x)
    assert bool(answer["findings"]) == (error != 1) and left(answer) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN, nn.Linear])
def test_only_an_rnn_in_traced_code_may_multiply_in_tf32(device, layer, monkeypatch):
    def reference(subject):
        found = real(subject)
        if subject._run.keeps_layouts:
            allowed.add(asked.call_args.kwargs["is_recurrent"])
        return found

    real, allowed, asked = FunctionSubject.reference, set(), Mock(wraps=placing.kernel_precision)
    monkeypatch.setattr(placing, "kernel_precision", asked)
    monkeypatch.setattr(FunctionSubject, "reference", reference)
    torch._dynamo.reset()
    model, x = layer(16, 16).to(device), torch.randn(3, 8, 16, device=device)
    with first_look() as answer, torch._dynamo.config.patch(allow_rnn=True):
        torch.export.export(model, (x,)).module()(x)
        torch.compile(model, backend="eager")(x)
    assert answer["findings"] == [] and allowed == {layer is not nn.Linear}
