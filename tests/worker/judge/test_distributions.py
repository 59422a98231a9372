"""Draws that stay within their support, and still come from the wrong distribution."""

import pytest
import torch
from torch.nn import functional as F

from checking_support import first_look
from torchrepro.worker.judge import distributions
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.oracles.formulas import attention

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
aten = torch.ops.aten


def draws(x):
    """Each operator's arguments, and others that stand for a kernel that is off."""
    chances = x.new_tensor([0.1, 0.2, 0.7]).expand(len(x), 3)
    return {
        aten.uniform_.default: ((x.clone(), 1.0, 3.0), (x.clone(), 1.0, 2.8)),
        aten.normal.Tensor_float: ((x, 2.0), (x, 2.5)),
        aten.exponential_.default: ((x.clone(), 2.0), (x.clone(), 2.5)),
        aten.log_normal_.default: ((x.clone(), 0.0, 1.0), (x.clone(), 0.3, 1.0)),
        aten.cauchy_.default: ((x.clone(), 0.0, 1.0), (x.clone(), 0.0, 1.5)),
        aten.geometric_.default: ((x.clone(), 0.3), (x.clone(), 0.4)),
        aten.random_.to: ((x.clone(), 7), (x.clone(), 6)),
        aten.bernoulli.default: ((x * 0.3,), (x * 0.4,)),
        aten.native_dropout.default: ((x, 0.1, True), (x, 0.2, True)),
        aten.poisson.default: ((x * 40,), (x * 42,)),
        aten.binomial.default: ((x * 90, x * 0.3), (x * 90, x * 0.32)),
        aten._standard_gamma.default: ((x * 0.5,), (x * 0.6,)),
        aten._sample_dirichlet.default: ((chances * 3,), (chances * 9,)),
        aten.multinomial.default: ((chances, 2), (chances.sqrt(), 2)),
    }


@pytest.mark.parametrize("device", DEVICES)
def test_a_draw_is_held_to_its_distribution(device):
    for operator, (given, other) in draws(torch.ones(20_000, device=device)).items():
        call = OpCall.bind(operator, given, {})
        assert distributions.fault(call, call.run()) is None, operator
        assert distributions.fault(call, operator(*other)), operator


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_sound_draws_pass_in_any_dtype_and_a_few_leave_the_generator_alone(dtype, device):
    for count in (3, 20_000):
        for operator, (given, _) in draws(torch.ones(count, device=device, dtype=dtype)).items():
            call = OpCall.bind(operator, given, {})
            try:
                drawn = call.run()
            except RuntimeError:  # It has no kernel for this dtype.
                continue
            state = torch.get_rng_state()
            assert distributions.fault(call, drawn) is None, (operator, count)
            assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_few_values_are_drawn_again_on_a_private_generator():
    with torch.library._scoped_library("aten", "IMPL") as library, first_look() as answer:
        library.impl("exponential_", lambda x, rate=1, **how: x.uniform_(**how), "CPU")
        torch.ones(2).exponential_()
    assert [(e["operator"], e["relation"]) for e in answer["findings"]] == [
        ("exponential_", "distribution")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attentions_backward_pass_must_use_the_mask_of_its_forward_pass(dtype):
    value, upstream = torch.randn(2, 3, 64, 16), torch.randn(2, 3, 64, 16)
    weights = torch.randn(2, 3, 64, 64).softmax(-1)
    kept, other = (F.dropout(weights, 0.05).to(dtype).float() for _ in range(2))
    operator = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    given = [each.to(dtype) for each in (upstream, value, value, value, kept @ value)]
    call = OpCall.bind(operator, given, {})
    for used, count in ((kept, 0), (torch.cat([kept[:1], other[1:]]), 3)):
        gradients = (None, None, (used.mT @ upstream).to(dtype))
        assert attention.heads_with_another_mask(call, gradients) == count


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_sound_fused_attention_keeps_its_mask(backend, dtype):
    if dtype is torch.float32 and backend != "EFFICIENT_ATTENTION":
        pytest.skip("it takes only 16 bits")
    given = torch.randn(3, 2, 4, 300, 64, device="cuda", dtype=dtype, requires_grad=True)
    kernel = torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend))
    with first_look() as answer, kernel:
        for is_causal in (False, True):
            y = F.scaled_dot_product_attention(*given, dropout_p=0.1, is_causal=is_causal)
            y.backward(torch.randn_like(y))
    assert answer["status"] == 0, answer
