"""A fault of each kind that an easy judge would miss. Each docstring is the signature's start."""

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import case


def either(make, right, wrong):
    return right if make.is_reference else wrong


@case()
def mostly_masked_log_probabilities(make):
    """y off by"""
    x, mask = make.randn(40, 100), make.tensor(torch.arange(100) > 3)
    return lambda: {"y": (x * either(make, 1, 1.1) - 1e9 * mask).log_softmax(-1)}


@case()
def beside_an_overflow(make):
    """y off by 1e-1"""
    x = make.tensor([*range(1, 60), 900], torch.float16)
    return lambda: {"y": x * x * either(make, 1, 1.1)}


@case()
def one_small_row_of_a_product(make):
    """y off by 1e0"""
    rows, weight = make.randn(32, 48), make.randn(48, 48)
    sizes = make.tensor([[1e-12]] + [[1e3]] * 31)
    keep = make.tensor([[either(make, 1.0, 0.0)]] + [[1.0]] * 31)
    return lambda: {"y": (rows * sizes) @ weight * keep}


@case()
def tail_flushed_to_zero(make):
    """y off by 1e0"""
    x = make.tensor([0.0, -1.0, -50.0, -60.0])
    return lambda: {"y": x.exp() * (x > either(make, -99, -40))}


@case()
def zero_beside_counts(make):
    """gap off by"""
    x, counts = make.randn(16), make.randint(10**7, (16,))
    return lambda: {"counts": counts.cumsum(0), "gap": x * 0 + either(make, 0, 1e-3)}


@case()
def half_an_update(make):
    """weight off by"""
    layer, x = make.module(nn.Linear(24, 8)), make.randn(8, 24)
    optimizer = torch.optim.SGD(layer.parameters(), lr=either(make, 2e-6, 1e-6))

    def step():
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()
        return {"weight": layer.weight}

    return step


@case()
def skipped_update_of_a_large_layer(make):
    """weight off by 1e0"""
    layer, x = make.module(nn.Linear(700, 700)), make.randn(8, 700)
    optimizer = torch.optim.Adam(layer.parameters(), lr=either(make, 1e-6, 0))

    def step():
        layer(x).square().sum().backward()
        optimizer.step()
        return {"weight": layer.weight}

    return step


@case()
def beside_a_half_precision_output(make):
    """y off by 1e-3"""
    x, h = make.randn(16, 16), make.randn(16, dtype=torch.bfloat16)
    return lambda: {"h": h.sin(), "y": x.softmax(0) * either(make, 1, 1.001)}


@case()
def narrower_result(make):
    """y has the wrong dtype"""
    x = make.randn(16)
    return lambda: {"y": x.cos().to(either(make, x.dtype, torch.float16))}


@case()
def wider_result(make):
    """y has the wrong dtype"""
    x = make.randn(16, dtype=torch.bfloat16)
    return lambda: {"y": x.cos().to(either(make, x.dtype, torch.float32))}


@case()
def float64_with_a_float32_constant(make):
    """y off by 1e-8"""
    x = make.randn(64, dtype=torch.float64)
    return lambda: {"y": x * either(make, 0.1, torch.tensor(0.1).item())}


@case(min_torch="2.0")
def compiled_on_both_sides(make):
    """y off by 1e0"""
    x = make.randn(16)

    def negating(graph, _):
        return lambda *inputs: [-each for each in graph(*inputs)]

    compiled = torch.compile(lambda x: x.cos() * 3, backend=negating)
    return lambda: {"y": compiled(x)}


@case()
def stale_on_the_third_call(make):
    """y off by 1e0"""
    x, calls = make.randn(16), []

    def step():
        calls.append(None)
        return {"y": x.roll(1) if len(calls) == either(make, 0, 3) else x + 0}

    return step


@case()
def unwritten_output_that_happens_to_be_right(make):
    """y has NaN"""
    x, calls = make.randn(64), []

    def step():
        y = torch.empty_like(x)
        written = 64 if make.is_reference or not calls else 60
        y[:written] = x[:written]
        calls.append(None)
        return {"y": y}

    return step


@case()
def the_second_best(make):
    """best differs"""
    x, w = make.randn(64, 32, dtype=torch.bfloat16), make.randn(32, 10, dtype=torch.bfloat16)
    return lambda: {"best": (x @ w).topk(2).indices[:, either(make, 0, 1)]}


@case()
def one_percent_behind_kinks(make):
    """grad_x off by 1e-2"""
    x, w = make.randn(256, 64, requires_grad=True), make.randn(64, 64)

    def step():
        y = F.max_pool1d((x @ w).relu(), 2).abs()
        return {name: g * either(make, 1, 1.01) for name, g in make.grads(y, {"x": x}).items()}

    return step


@case()
def a_spoilt_eigenvector(make):
    """vectors off by"""
    x = make.randn(12, 12)

    def step():
        vectors = torch.linalg.eigh(x + x.T).eigenvectors
        return {"vectors": torch.cat([vectors[:1] * either(make, 1, -1), vectors[1:]])}

    return step


@case()
def beside_a_badly_conditioned_output(make):
    """steady off by 1e-3"""
    x = make.rand(64)
    return lambda: {"wild": (x * 1e9 / 7).sin(), "steady": x.sin() * either(make, 1, 1.001)}


@case()
def after_a_draw_in_the_set_up(make):
    """y off by 1e-3"""
    x = make.randn(32)
    noise = torch.rand_like(x)
    return lambda: {"y": (x + noise) * either(make, 1, 1.001)}


@case(min_torch="2.5")
def in_a_jagged_output(make):
    """y off by 1e-2"""
    x = torch.nested.nested_tensor_from_jagged(make.randn(9, 4), make.tensor([0, 2, 9]))
    return lambda: {"y": x.sin() * either(make, 1, 1.01)}


@case()
def ten_percent_under_autocast(make):
    """grad_0.weight off by 1e-1"""
    layers = [each for _ in range(4) for each in (nn.Linear(48, 48), nn.ReLU())]
    net, x = make.module(nn.Sequential(*layers)), make.randn(32, 48)

    def step():
        with make.autocast():
            y = net(x)
        grads = make.grads(y, net)
        return {**grads, "grad_0.weight": grads["grad_0.weight"] * either(make, 1, 1.1)}

    return step


@case()
def small_gradient_of_a_logarithm(make):
    """grad_x off by 1e-1"""
    x = make.randn(64, 32, dtype=torch.bfloat16, requires_grad=True)

    def step():
        grads = make.grads(F.logsigmoid(x).mean(), {"x": x})
        return {"grad_x": grads["grad_x"] * either(make, 1, 1.125)}

    return step


@case()
def half_precision_in_a_large_step(make):
    """y off by 1e-4"""
    x = make.randn(1300, 1300)
    return lambda: {"y": (x * 3).to(either(make, x.dtype, torch.float16)).to(x.dtype)}


@case()
def whole_numbers_read_as_wider_ones(make):
    """y differs"""
    x = make.randint(100, (16,), dtype=torch.int32)
    return lambda: {"y": (3 * x).add_(either(make, 1, 2)).view(torch.int64)}


@case()
def remainder_of_a_huge_dividend(make):
    """y off by"""
    x, kept = make.tensor([2.0**40, 10.0, 12.0]), make.tensor([either(make, 1.0, 0.0), 1.0, 1.0])
    return lambda: {"y": x.remainder(7) * kept}


@case()
def exact_quotient_truncated_too_low(make):
    """y off by"""
    a, b = make.tensor([148.0, 150.0]), make.tensor([37.0, 37.0])
    lost = make.tensor([either(make, 0.0, 1.0), 0.0])
    return lambda: {"y": a.div(b, rounding_mode="trunc") - lost}
