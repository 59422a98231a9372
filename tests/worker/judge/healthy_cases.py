"""Sound steps of each kind that a strict judge would fail.

A docstring holds words of the note that says why the pass is unchecked. Without one it is checked.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import case


@case()
def initialised_in_place(make):
    layer, x = make.module(nn.Conv1d(4, 4, 3)), make.randn(2, 4, 16)
    nn.init.trunc_normal_(layer.weight)
    mask = torch.rand_like(x) > 0.3
    return lambda: {"y": layer(x * mask)}


@case()
def inputs_built_before_make(make):
    x = make.tensor((torch.randn(4096) * 0.3 + 7).sqrt().exp(), torch.float16)
    return lambda: {"y": x - 14}


@case()
def sorted_half_precision_scores(make):
    x = make.randn(16, 300, dtype=torch.bfloat16)

    def step():
        scores = x.tanh()
        return {
            "order": scores.argsort(),
            "least": scores.argmin(1),
            "top": scores.topk(5, sorted=False)[0],
        }

    return step


@case()
def experts_chosen_in_a_loop(make):
    gate, x = make.module(nn.Linear(16, 4)), make.randn(1024, 16)
    experts = make.randn(4, 16, 16)

    def step():
        with make.autocast():
            chosen = gate(x).argmax(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            y[chosen == number] = x[chosen == number] @ expert
        return {"y": y}

    return step


@case()
def quantised(make):
    x, w = make.randn(128, 64, dtype=torch.bfloat16), make.randn(64, 128, dtype=torch.bfloat16)
    return lambda: {"levels": (x @ w).to(torch.int8), "floor": (x @ w / 3).floor(), "is": x @ w > 1}


@case()
def factorisations(make):
    x = make.randn(4, 12, 8)

    def step():
        square = x[:, :8]
        values, vectors = torch.linalg.eig(square)
        q, r = torch.linalg.qr(x, "complete")
        u, _, vh = torch.linalg.svd(x)
        basis = torch.linalg.eigh(x.mT @ x).eigenvectors
        return {"values": values, "vectors": vectors, "q": q, "r": r, "u": u, "vh": vh, "e": basis}

    return step


@case()
def defaults_of_the_dtype(make):
    x, low_rank = make.randn(16) * 1e-4, make.randn(8, 2) @ make.randn(2, 8)

    def step():
        floor = x.square().clamp(min=torch.finfo(x.dtype).eps)
        return {
            "floor": floor,
            "finite": (x / 0).nan_to_num(),
            "pinv": torch.linalg.pinv(low_rank, rtol=1e-4),
        }

    return step


@case()
def variance_from_large_moments(make):
    x = make.randn(16, 256) + 100
    return lambda: {"variance": x.square().mean(1) - x.mean(1).square()}


@case()
def nearly_singular_solve(make):
    places = make.tensor(torch.arange(5.0))
    hilbert = 1 / (places[:, None] + places + 1)
    return lambda: {"x": torch.linalg.solve(hilbert, places)}


@case()
def distances_to_themselves(make):
    x = make.randn(64, 16)
    return lambda: {"distances": torch.cdist(x, x)}


@case()
def lost_to_rounding(make):
    """zeros would pass"""
    x = make.rand(256)
    return lambda: {"y": (x * 1e9 / 7).sin()}


@case()
def update_below_rounding(make):
    """a skipped one would pass"""
    weight = make.randn(64, dtype=torch.bfloat16).abs() + 1
    return lambda: {"weight": weight.sub_(1e-5)}


@case()
def empty(make):
    """nothing was compared"""
    x = make.randn(3, 0)
    return lambda: {"y": x.cos()}


@case()
def bias_before_a_norm_in_a_large_step(make):
    net = make.module(nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)))
    x = make.randn(8, 4, 96, 96)
    return lambda: make.grads(net(x), net)


@case()
def strided_nested_output(make):
    parts = [make.randn(2, 4), make.randn(5, 4)]
    return lambda: {"y": F.gelu(torch.nested.nested_tensor(parts))}


@case()
def sparse_product(make):
    x = make.randn(16, 16)
    return lambda: {"y": torch.sparse.mm(x.relu().to_sparse(), x)}


@case()
def through_python(make):
    x = make.randn(500)
    return lambda: {"y": make.tensor([(x * x).sum().item(), *(x * x).cumsum(0).tolist()[:9]])}


@case()
def formula_in_float64(make):
    x = make.randn(64, 300)

    def step():
        if make.is_reference:
            wide = x.double()
            return {"y": wide - wide.exp().sum(1, keepdim=True).log()}
        return {"y": x.log_softmax(1)}

    return step


@case()
def formula_in_python(make):
    x = make.randn(64)

    def step():
        if make.is_reference:
            return {"y": torch.tensor([v / 2 * math.erfc(-v / 2**0.5) for v in x.tolist()])}
        return {"y": F.gelu(x)}

    return step


@case()
def formula_that_needs_float64_inputs(make):
    x = make.randn(64)
    assert not make.is_reference or x.dtype is torch.float64
    return lambda: {"y": x.exp()}


@case()
def state_from_call_to_call(make):
    x = make.randn(8, requires_grad=True)

    def step():
        x.square().sum().backward()
        return {"grad": x.grad}

    return step


@case()
def step_that_can_run_only_once(make):
    x = make.randn(8, requires_grad=True)
    loss = x.exp().sum()
    return lambda: {"grad": torch.autograd.grad(loss, x)[0]}


@case()
def encoder_under_autocast(make):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    net, x = make.module(nn.TransformerEncoder(layer, 2)), make.randn(4, 12, 32)

    def step():
        with make.autocast():
            y = net(x)
        return {"y": y, **make.grads(y, net)}

    return step


@case()
def in_inference_mode(make):
    layer, x = make.module(nn.Linear(16, 16)), make.randn(4, 16)

    def step():
        with torch.inference_mode():
            return {"y": F.layer_norm(layer(x), (16,)).reshape(2, -1)}

    return step


@case()
def filter_taps_that_meet_only_zeros(make):
    x = make.tensor(F.pad(torch.rand(4, 64, 1, 12), (0, 0, 0, 11)))
    conv = make.module(nn.Conv2d(64, 256, 3, padding=1))
    return lambda: make.grads(conv(x), conv)


@case()
def quotients_that_round_up_to_whole_numbers(make):
    b = make.rand(4096) + 1
    a = make.tensor((b.cpu() * torch.arange(4096)).float())
    return lambda: {"quotient": a.div(b, rounding_mode="trunc"), "rest": a.fmod(b)}


@case()
def kinks_that_cannot_be_replayed(make):
    """near ties may have fallen otherwise"""
    layers = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(12)]
    net = make.module(nn.Sequential(*(each for layer in layers for each in layer)))
    x = make.randn(128, 64, requires_grad=True)

    def step():
        # Like compiled code, this step rounds otherwise while its choices are recorded.
        is_recorded = not make.is_reference and torch._C._len_torch_dispatch_stack()
        with make.autocast(None if is_recorded else torch.bfloat16):
            return make.grads(net(x), {"x": x})

    return step


def _one_kink(make, falls_otherwise):
    x, weight = make.randn(1024, 512, requires_grad=True), make.randn(512, 8)
    other = make.randn(512, 64) * 0.3  # Its own kinks are replayed.
    weight[0] *= 0.3
    keep = torch.ones_like(x)
    keep[0, 0] = 1e-6

    def step():
        is_judged_run = not make.is_reference and not torch._C._len_torch_dispatch_stack()
        z = x * 1.5 - (x * 1.5 * (1 - keep)).detach()
        nudge = (1 - keep) * (1e-5 if is_judged_run and falls_otherwise() else -1e-5)
        with make.autocast(torch.bfloat16):
            y = torch.cat([(z + nudge).bfloat16().relu() @ weight, (x @ other).relu()], 1)
            return make.grads(y, {"x": x})

    return step


@case()
def one_kink_that_falls_otherwise_in_the_recorded_run(make):
    """near ties may have fallen otherwise"""
    return _one_kink(make, lambda: True)


_IN_EACH_CALL = iter([True] + [False] * 100)


@case()
def one_kink_that_falls_otherwise_from_call_to_call(make):
    return _one_kink(make, lambda: next(_IN_EACH_CALL))


@case()
def foreach_write_to_a_view(make):
    x = make.randn(3, 4, requires_grad=True)

    def step():
        view = (x * 1).t()
        torch._foreach_add_([view], [view.flip(0)])
        return make.grads(view * 2, {"x": x})

    return step


@case()
def norm_of_a_constant_gradient(make):
    x, weight = make.randn(2, 4, 9, 10, requires_grad=True), make.randn(4)

    def step():
        (gradient,) = torch.autograd.grad(F.batch_norm(x, None, None, weight, None, True).sum(), x)
        # CUDA's kernel multiplies by a rounded 1/180, so the gradient and its mean differ.
        is_cell = not torch._C._len_torch_dispatch_stack()
        return {"grad_x": gradient + weight.view(4, 1, 1) * (6e-8 * is_cell)}

    return step
