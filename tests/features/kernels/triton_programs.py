"""Small programs with Triton kernels, each sound or with one planted fault.

`triton_programs.py DEVICE` checks them all in one process, and prints their answers as JSON.
"""

import json
import sys

import torch
import triton
import triton.language as tl
from torch.nn import functional as F

import torchrepro
from checking_support import first_look

DEVICE = "cpu"
PROGRAMS = {}


def program(*bugs):
    """It is run with no bug, and with each of these."""

    def register(run):
        for bug in ("sound", *bugs):
            PROGRAMS[f"{run.__name__} {bug}"] = (run, bug)

    return register


def noise(*shape, shift=0.0, learns=True):
    return (torch.randn(*shape, device=DEVICE) + shift).requires_grad_(learns)


def train(y):
    (y * torch.randn_like(y)).sum().backward()


@triton.jit
def cube_kernel(x, g, y, count, BUG: tl.constexpr, BACKWARD: tl.constexpr):
    at = tl.arange(0, 128)
    inside = at < count
    value = tl.load(x + at + (BUG == "reads outside"), mask=inside, other=0.0)
    result = value * value * value
    if BACKWARD:
        upstream = tl.load(g + at, mask=inside, other=0.0)
        if BUG == "ignores upstream":
            upstream = 1.0
        result = upstream * value * value * (3.09 if BUG == "derivative" else 3.0)
        if BUG == "overwrites upstream":
            tl.store(g + at, result, mask=inside)
    if BUG == "overwrites input":
        tl.store(x + at, result, mask=inside & BACKWARD)
    if BUG == "accumulates":
        result += tl.load(y + at, mask=inside, other=0.0)
    if BUG == "unwritten":
        inside = at < count - 3
    if BUG == "writes outside":
        inside = at <= count
    tl.store(y + at, result, mask=inside)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bug):
        ctx.bug = bug
        ctx.save_for_backward(x := x if bug == "input strides" else x.contiguous())
        y = x.new_empty(x.shape) if bug != "writes outside" else x
        cube_kernel[(1,)](x, x, y, x.numel(), bug, False)
        return y.clone() if y is x else y

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        if ctx.bug == "left out":
            return None, None
        g, dx = g if ctx.bug == "upstream strides" else g.contiguous(), x.new_empty(x.shape)
        cube_kernel[(1,)](x, g, dx, x.numel(), ctx.bug, True)
        return dx, None


@program("derivative", "left out", "unwritten", "accumulates")
def dense(bug):
    train(Cube.apply(noise(6, 10), bug))


@program("reads outside", "writes outside")
def in_a_larger_buffer(bug):
    train(Cube.apply((noise(7, 10) * 1)[:6], bug))


@program("input strides", "upstream strides")
def transposed(bug):
    y = Cube.apply(noise(10, 6).t(), bug)
    y.backward(torch.randn(10, 6, device=DEVICE).t())


@program("ignores upstream")
def summed(bug):
    Cube.apply(noise(6, 10), bug).backward(torch.ones(6, 10, device=DEVICE))


@program("overwrites input")
def after_tanh(bug):
    train(Cube.apply(noise(6, 10).tanh(), bug))


@program("overwrites upstream")
def beside_a_residual(bug):
    x = noise(6, 10)
    train(x + Cube.apply(x * 2, bug))


@program("overwrites input", "overwrites upstream", "input strides")
def unread(bug):
    train(Cube.apply(noise(6, 10) * 2, bug))


def bare_cube(x, bug="sound"):
    y = torch.empty_like(x)
    cube_kernel[(1,)](x, x, y, x.numel(), bug, False)
    return y


@program("unwritten")
def bare(bug):
    bare_cube(noise(60, learns=False), bug).clone().sum().item()


@program("unwritten")
def bare_and_sliced(bug):
    (bare_cube(noise(60, learns=False), bug) * 2)[:57].sum().item()


@program("one part")
def filled_in_parts(bug):
    x, y = noise(2, 30, learns=False), torch.empty(2, 30, device=DEVICE)
    for part in range(1 if bug == "one part" else 2):
        cube_kernel[(1,)](x[part], x, y[part] if part else y, 30, "sound", False)
    y.sum().item()


@program("cut")
def beside_autograd(bug):
    x = noise(60)
    y = bare_cube(x)
    y.mean().item()
    train(x * (y.exp() if bug == "cut" else y.detach().exp()))


@triton.jit
def norm_kernel(x, y, width, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < width
    row = tl.load(x + at, mask=inside, other=0.0)
    centred = row - tl.sum(row) / width
    if BUG != "padding":
        centred = tl.where(inside, centred, 0.0)
    variance = tl.sum(centred * centred) / (width - (BUG == "unbiased"))
    tl.store(y + at, centred / tl.sqrt(variance + 1e-5), mask=inside)


def norm(x, bug):
    y = torch.empty_like(x)
    norm_kernel[(len(x),)](x, y, x.shape[1], bug, triton.next_power_of_2(x.shape[1]))
    return y


@program("padding", "unbiased")
def layer_norm(bug):
    norm(noise(2, 48, shift=2.0, learns=False), bug)


@program("unbiased")
def with_a_reference(bug):
    def fused(x):
        return norm(x, bug)

    torchrepro.reference(fused, lambda x: F.layer_norm(x, x.shape[1:]))
    fused(noise(2, 48, learns=False))


@triton.jit
def shift_kernel(x, shifts, y, BUG: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 8)
    shift = tl.load(shifts + (0 if BUG == "first row" else row) * 8 + at)
    if BUG == "positional":
        shift += row
    tl.store(y + row * 8 + at, tl.sin(tl.load(x + row * 8 + at) + shift))


@program("first row", "positional")
def rows(bug):
    x, shifts = noise(3, 8, learns=False), noise(3, 8, learns=False)
    shift_kernel[(3,)](x, shifts, torch.empty_like(x), bug)


def _tuned():
    configs = [triton.Config({"BLOCK": size}) for size in (64, 32)]
    timings = iter([[1.0] * 3, [2.0] * 3])

    @triton.autotune(configs, key=["count"], do_bench=lambda *args, **kwargs: next(timings))
    @triton.jit
    def total_kernel(x, y, count, BUG: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        sums = tl.load(x + at, mask=at < count, other=0.0)
        if BUG != "one block":
            sums += tl.load(x + BLOCK + at, mask=BLOCK + at < count, other=0.0)
        tl.store(y, tl.sum(sums))

    return total_kernel


@program("one block")
def tuned(bug):
    kernel, y = _tuned(), torch.empty(1, device=DEVICE)
    kernel[lambda meta: (1,)](noise(50, learns=False), y, 50, bug)
    assert [each.kwargs for each in kernel.cache.values()] == [{"BLOCK": 64}]
    assert kernel.best_config.kwargs == {"BLOCK": 64}


@program()
def a_sum_for_each_block(bug):
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]

    @triton.autotune(configs, key=[], do_bench=lambda *args, **kwargs: [1.0] * 3)
    @triton.jit
    def sums_kernel(x, y, BLOCK: tl.constexpr):
        at = tl.program_id(0)
        tl.store(y + at, tl.sum(tl.load(x + at * BLOCK + tl.arange(0, BLOCK))))

    def sums(x, y):
        sums_kernel[lambda meta: (64 // meta["BLOCK"],)](x, y)
        return y[: 64 // sums_kernel.best_config.kwargs["BLOCK"]].sum()

    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: sums(x, x.new_empty(4)))

    x = noise(64, learns=False)
    sums(x, x.new_zeros(4))
    Total.apply(x)


@triton.heuristics({"BLOCK": lambda given: 4})
@triton.jit
def exp_kernel(x, y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), tl.exp(tl.load(x + tl.arange(0, BLOCK))))


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *options):
        exp_kernel[(1,)](x, y := torch.zeros_like(x))
        ctx.save_for_backward(y)
        return y.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], *[None] * (len(ctx.needs_input_grad) - 1)


exp = Exp.apply


@program("takes an object")
def many_steps(bug):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return exp(super().forward(x), *[print] * (bug != "sound"))

    model = Model(4, 4, device=DEVICE)
    for _ in range(6):
        model(torch.ones(4, device=DEVICE)).sum().backward()


COUNTS = torch.zeros(1)


@triton.jit
def count_kernel(counts):
    tl.store(counts, tl.load(counts) + 1)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        count_kernel[(1,)](COUNTS)
        return x * 2


@program()
def counting(bug):
    global COUNTS
    COUNTS = COUNTS.to(DEVICE)
    Counted.apply(noise(3, learns=False))
    count_kernel[(1,)](COUNTS)
    assert COUNTS.item() == 2


if __name__ == "__main__":
    DEVICE, answers = sys.argv[1], {}
    for name, (run, bug) in PROGRAMS.items():
        torch.manual_seed(0)
        with first_look() as answers[name]:
            run(bug)
    print(json.dumps(answers))
