"""A Function whose backward pass is itself differentiated."""

import pytest
import torch

from checking_support import first_look


class Growth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saves):
        ctx.saves, inner = saves, x.exp()
        ctx.save_for_backward(inner if saves == "an intermediate" else x)
        return x.round() if saves == "nothing" else inner + 1

    @staticmethod
    def backward(ctx, upstream):
        (saved,) = ctx.saved_tensors
        slopes = {"an intermediate": saved, "its input": saved.exp(), "nothing": 1}
        return upstream * slopes[ctx.saves], None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("saves", ["an intermediate", "its input", "nothing"])
@pytest.mark.parametrize("makes_a_graph", [False, True])
def test_a_saved_intermediate_spoils_only_a_second_derivative(device, saves, makes_a_graph):
    x = torch.randn(16, device=device, requires_grad=True)
    with first_look() as answer:
        torch.autograd.grad((Growth.apply(x, saves) * x).sum(), x, create_graph=makes_a_graph)
    is_wrong = makes_a_graph and saves == "an intermediate"
    assert [each["relation"] for each in answer["findings"]] == ["second_derivative"] * is_wrong
    assert answer["status"] == is_wrong
