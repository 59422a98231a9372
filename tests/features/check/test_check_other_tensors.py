"""Nested, quantized and packed tensors, 8-bit products, and memory that nothing wrote."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import spoiling
from checking_support import first_look

pytestmark = [
    pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def named(program):
    with first_look() as answer:
        program()
    print(answer["findings"])
    gaps = [each for each in answer["coverage"]["unchecked"] if each["gap"]]
    assert answer["status"] == bool(answer["findings"]), gaps
    return [each["operator"] for each in answer["findings"]]


@contextlib.contextmanager
def changed(name, key, change):
    sound = torch.library.get_kernel(name, key)
    with torch.library._scoped_library(name.partition("::")[0], "IMPL") as library:
        library.impl(name, lambda *a, **k: change(sound.call_boxed(*a, **k)), key, with_keyset=True)
        yield


def leave_in_a_cycle(gradient):
    cycle = [gradient]
    cycle.append(cycle)
    gc.collect()  # It is now among the old objects, which are seldom collected.


def ragged(layout, device="cpu"):
    samples = [torch.randn(length, 8, device=device) for length in (3, 5, 2)]
    return torch.nested.nested_tensor(samples, layout=layout, requires_grad=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_sound_program_on_nested_tensors_has_no_gap(layout, device):
    layer = nn.Linear(8, 8).to(device)

    def program():
        y = F.gelu(layer(ragged(layout, device))).softmax(-1)
        torch.nested.to_padded_tensor(y * y, 0.0).sum().backward()

    assert named(program) == []


def test_a_jagged_function_and_its_gradient_are_held_against_each_samples(monkeypatch):
    from torch.nested._internal import ops

    x = ragged(torch.jagged)
    sound = ops.lookup_jagged

    def rolling(overload):
        def lookup(function, *args, **kwargs):
            found = sound(function, *args, **kwargs)

            def rolled(*args, **kwargs):
                y = found(*args, **kwargs)
                y._values.copy_(y._values.roll(1, 0))
                return y

            return rolled if function is overload else found

        return lookup

    for overload in (torch.ops.aten.gelu.default, torch.ops.aten.gelu_backward.default):
        monkeypatch.setattr(ops, "lookup_jagged", rolling(overload))
        assert named(lambda: F.gelu(x)) == ["gelu"]
    monkeypatch.setattr(ops, "lookup_jagged", sound)
    assert named(x.sum) == []
    monkeypatch.setitem(ops.JAGGED_OPS_TABLE, torch.ops.aten.sum.default, lambda *_: torch.ones(()))
    assert named(x.sum) == ["sum"]


@pytest.mark.parametrize(("shift", "found"), [(0, []), (1, ["narrow"])])
def test_a_jagged_constructor_is_held_to_the_spans_that_it_was_given(shift, found, monkeypatch):
    from torch.nested._internal import nested_tensor as inner

    sound, x = inner.jagged_from_tensor_and_lengths, torch.randn(3, 6, 4)
    monkeypatch.setattr(
        inner, sound.__name__, lambda x, starts, lengths: sound(x, starts + shift, lengths)
    )
    spans = torch.tensor([1, 0, 2]), torch.tensor([2, 3, 1])

    def program():
        torch.nested.narrow(x, 1, *spans, layout=torch.jagged).unbind()
        torch.nested.masked_select(x[0], x[0] > 0)[1].sum()

    assert named(program) == found


def test_a_function_across_the_samples_of_a_jagged_tensor_is_a_gap():
    x = ragged(torch.jagged).detach()
    with first_look() as answer:
        x.relu_().sum((0, 1))
    assert [each["operator"] for each in answer["coverage"]["unchecked"] if each["gap"]] == ["sum"]


def test_a_wrong_kernel_for_nested_tensors_is_named():
    x = ragged(torch.strided).detach()
    with changed("aten::gelu", "NestedTensorCPU", lambda y: y * 1.001):
        assert named(lambda: F.gelu(x)) == ["gelu"]


@pytest.mark.parametrize(("levels", "found"), [(0, []), (2, ["add", "avg_pool2d"])])
def test_a_quantized_result_is_held_to_the_next_level(levels, found):
    def moved(y):
        shifted = y.int_repr().clamp(max=250) + levels
        return torch._make_per_tensor_quantized_tensor(shifted, y.q_scale(), y.q_zero_point())

    layer = torch.ao.nn.quantized.dynamic.Linear(8, 4)
    layer.set_weight_bias(torch.quantize_per_tensor(torch.randn(4, 8), 0.05, 0, torch.qint8), None)

    def program():
        x = torch.quantize_per_tensor(torch.randn(1, 2, 8, 16), 0.05, 128, torch.quint8)
        layer(F.avg_pool2d(torch.ops.quantized.add(x, x, 0.1, 128), 2).dequantize())

    with (
        changed("quantized::add", "QuantizedCPU", moved),
        changed("aten::avg_pool2d", "QuantizedCPU", moved),
    ):
        assert named(program) == found


class Packed(torch.Tensor):
    """A weight of whole numbers and a scale, which its product takes `times` over."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, levels, times):
        own = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=torch.float32)
        own.levels, own.times = levels, times
        return own

    def dequantize(self):
        return self.levels / 64

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(args[0], args[1].dequantize() * args[1].times)


@pytest.mark.parametrize(("times", "found"), [(1.2, []), (1.6, ["mm"])])
def test_a_packed_weight_is_held_against_the_plain_one(times, found):
    weight = Packed(torch.randint(-128, 128, (8, 4), dtype=torch.int8), times)
    assert named(lambda: torch.mm(torch.randn(3, 8), weight)) == found


@pytest.mark.parametrize("device", DEVICES)
def test_products_of_8_bit_numbers_are_judged(device):
    x, weight = (torch.randn(32, 64, device=device).to(torch.float8_e4m3fn) for _ in range(2))
    scales = torch.rand(32, 1, device=device), torch.rand(1, 32, device=device)
    whole = torch.randint(-64, 64, (32, 32), dtype=torch.int8, device=device)

    def program():
        torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16)
        torch._int_mm(whole, whole.T)

    assert named(program) == []
    with (
        changed("aten::_scaled_mm", device.upper(), lambda y: y * 1.1),
        changed("aten::_int_mm", device.upper(), lambda y: y + (y == y.max())),
    ):
        assert named(program) == ["_scaled_mm", "_int_mm"]


@pytest.mark.gpu
@pytest.mark.parametrize("cuts_the_sum", [False, True])
def test_a_grouped_product_of_8_bit_numbers_is_judged(cuts_the_sum):
    x, weights = (torch.randn(e, 64, 64, device="cuda").to(torch.float8_e4m3fn) for e in (1, 2))
    ends, scales = torch.tensor([16, 64]).int().cuda(), torch.rand(2, 2, 64, device="cuda")
    given = (x[0], weights.mT, scales[0, 0], scales[1])
    if cuts_the_sum:
        given = (x[0], weights[0].mT, *scales.flatten(1))

    def program():
        torch._scaled_grouped_mm(*given, offs=ends, out_dtype=torch.bfloat16)

    assert named(program) == []
    with changed("aten::_scaled_grouped_mm", "CUDA", lambda y: y * 1.1):
        assert named(program) == ["_scaled_grouped_mm"]


def test_a_result_that_is_right_only_in_clean_memory_is_named():
    errors = iter([1.0])

    def from_old_memory(y):
        """Only its first run meets old values, and the test's own heap may hold a few NaN."""
        fresh = torch.empty_like(y)
        return y + next(errors, 0.0) + (fresh if fresh.isnan().all() else 0)

    with changed("aten::cumsum", "CPU", from_old_memory):
        assert named(lambda: torch.ones(4099).cumsum(0)) == ["cumsum"]


def test_the_stand_ins_of_torch_func_are_no_unwritten_memory():
    with first_look() as answer:
        convolved = torch.func.grad(lambda weight, x: F.conv1d(x[None], weight).sum())
        torch.vmap(convolved, (None, 0))(torch.randn(2, 3, 2), torch.randn(4, 3, 5))
        torch.func.hessian(lambda x: F.layer_norm(x, [4]).pow(3).sum())(torch.randn(4))
    assert not answer["findings"]
    assert "unfollowed" not in {each["why"] for each in answer["coverage"]["unchecked"]}


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_weight_that_nothing_wrote_is_named_once_it_reaches_the_loss(is_loaded):
    def program():
        model = nn.utils.skip_init(nn.Linear, 4, 4).double()
        nn.utils.skip_init(nn.Linear, 4, 4)(torch.ones(4))
        model.weight.detach().numpy()[:] = 0
        if is_loaded:
            model.bias.data.copy_(torch.ones(4))
        model(torch.empty(2, 4).zero_().double()).sum().backward()

    assert named(program) == ([] if is_loaded else ["addmm"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_read", [True, False])
def test_the_rows_beyond_the_last_group_are_a_fault_only_if_they_are_read(is_read, device):
    if not hasattr(F, "grouped_mm"):
        pytest.skip("it needs torch 2.10")
    x = torch.randn(32, 16, device=device).bfloat16()
    weights = torch.randn(2, 16, 16, device=device).bfloat16().requires_grad_()
    ends = torch.tensor([8, 16], dtype=torch.int32, device=device)

    def program():
        routed = F.grouped_mm(x, weights.mT, offs=ends)
        routed.register_hook(leave_in_a_cycle)
        y = routed.tanh()
        (y if is_read else y[:16]).float().sum().backward()

    assert named(program) == ["_grouped_mm"] * is_read
