import math

import pytest
import torch

import judging_support as judged
import spoiling
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.oracles import formulas
from torchrepro.worker.ops import judging


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("projection", [0, 2])
def test_cudnns_lstm_takes_its_weights_as_columns_as_autocast_gives_them(projection):
    layer, x = torch.nn.LSTM(3, 5, 2, proj_size=projection), torch.randn(4, 2, 3)
    state = torch.zeros(2, 2, projection or 5), torch.zeros(2, 2, 5)
    columns = [each.detach().reshape(-1, 1) for each in layer.parameters()]
    sizes = (2, 5, projection, 2)  # cuDNN's number for an LSTM, two widths, and the layers
    options = (False, 0.0, True, False, [], None)
    arguments = (x, columns, len(columns) // 2, None, *state, *sizes, *options)
    call = OpCall.bind(torch.ops.aten._cudnn_rnn.default, arguments, {})
    torch.testing.assert_close(formulas.of(call)(call)[0], layer(x, state)[0])


def test_a_bags_gradient_is_scaled_by_each_rows_own_count():
    indices, weight = torch.tensor([[1, 1, 3]]), torch.ones(4, 2, requires_grad=True)
    options = {"mode": "sum", "scale_grad_by_freq": True}
    y = torch.nn.functional.embedding_bag(indices, weight, **options)
    found = []

    class Listening(DispatchMode):
        def handle(self, call):
            if formula := formulas.of(call):
                found.append(formula(call))
            return call.run()

    with Listening():
        y.sum().backward()
    assert [each[:, 0].tolist() for each in found] == [[0, 1, 0, 1]]


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="it needs torch 2.10")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shapes", "ends"),
    [
        ([(24, 16), (3, 16, 8)], [8, 8, 24]),
        ([(24, 16), (3, 16, 8)], [8, 8, 16]),
        ([(3, 8, 16), (16, 24)], [8, 8, 16]),
        ([(8, 24), (24, 16)], [8, 8, 24]),
        ([(3, 8, 16), (3, 16, 8)], None),
    ],
)
def test_a_grouped_product_is_judged_up_to_the_end_of_its_last_group(shapes, ends, dtype):
    def product(left, right):
        return torch.nn.functional.grouped_mm(left, right, offs=offsets)

    offsets = ends and torch.tensor(ends, dtype=torch.int32)
    args = [torch.randn(each).to(dtype) for each in shapes]
    assert judged.as_operators(product, args) == "right"
    learning = [each.detach().requires_grad_() for each in args]
    whole = judging.judge_whole(torch.nn.functional.grouped_mm, learning, {"offs": offsets})
    assert judged.word(whole) == ("parts_only" if ends and ends[-1] == 16 else "right")
    with spoiling.spoilt("_grouped_mm", spoiling.scaled(1.05)):
        assert judged.as_operators(product, args) == "wrong"


class FromStoredSums(torch.autograd.Function):
    """As CUDA's efficient kernel: by base 2 in its forward pass, and by base e in its backward."""

    @staticmethod
    def forward(ctx, q, k, v, scale):
        scores = q @ k.mT * 8**-0.5
        in_bits = scores * math.log2(math.e)
        top = in_bits.amax(-1, keepdim=True)
        sums = top / math.log2(math.e) + (in_bits - top).exp2().sum(-1, keepdim=True).log()
        ctx.weights = (scores - sums).exp() * scale
        return scores.softmax(-1) @ v

    @staticmethod
    def backward(ctx, upstream):
        return None, None, ctx.weights.mT @ upstream, None


@pytest.mark.parametrize(("scale", "outcome"), [(1, "pass"), (1.001, "wrong")])
def test_attentions_backward_pass_may_round_large_scores_anew(scale, outcome):
    torch.manual_seed(0)
    q, k, v, upstream = torch.empty(4, 4, 4, 6, 8).uniform_(-9, 9)
    y = FromStoredSums.apply(q, k, v.requires_grad_(), scale)
    (of_v,) = torch.autograd.grad(y, v, upstream)
    overload = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    given = (upstream, q, k, v.detach(), y.detach(), (q @ k.mT * 8**-0.5).logsumexp(-1), 0.0, False)
    found = judging.before(overload, given, {}).judge((*overload(*given)[:2], of_v))
    assert found.outcome.value == outcome

    def attend(v):
        if torch.backends.cuda.flash_sdp_enabled():
            return FromStoredSums.apply(q, k, v, scale)
        return torch.nn.functional.scaled_dot_product_attention(q.to(v), k.to(v), v)

    assert judging.judge_whole(attend, (v,), {}).outcome.value == outcome


@pytest.mark.parametrize(("scale", "outcome"), [(1.0, "pass"), (1.05, "wrong")])
def test_a_gpus_attention_is_measured_though_it_also_returns_lengths(scale, outcome):
    q, k, v = (6 * torch.randn(3, 1, 2, 16, 8)).bfloat16()
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v) * scale
    overload = torch.ops.aten._scaled_dot_product_flash_attention.default
    found = judging.before(overload, (q, k, v), {}).judge((y, *[None] * 8))
    assert found.outcome.value == outcome
