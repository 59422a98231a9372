"""`autograd.Function`s and custom operators that are written in torch, under `check`."""

import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchrepro
from checking_support import first_look, reasons
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.judge.references import placing

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def function(name, forward, backward):
    """`backward` takes the upstream gradient and the arguments. Each call makes a new class."""

    def run(ctx, *args):
        ctx.save_for_backward(*args)
        return forward(*args)

    members = {
        "forward": staticmethod(run),
        "backward": staticmethod(lambda ctx, g: backward(g, *ctx.saved_tensors)),
    }
    return type(name, (torch.autograd.Function,), members)


def by_autograd(name, forward, spoil=lambda each: each):
    def backward(g, *args):
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in args]
            return tuple(map(spoil, torch.autograd.grad(forward(*leaves), leaves, g)))

    return function(name, forward, backward)


def train(kernel, *inputs):
    y = getattr(kernel, "apply", kernel)(*(each.requires_grad_() for each in inputs))
    (y * torch.randn_like(y)).sum().backward()


def named(found):
    return {each["operator"]: each["relation"] for each in found["findings"]}


def shown(found):
    return {each["operator"]: (each["basis"], each["held_to"]) for each in found["kernels"]}


AWKWARD = {
    "Kinked": lambda x, w: (x * w - 0.3).abs().cummax(-1).values,
    "Saturated": lambda x, w: (8 * x).tanh() * w,
    "Scalar": lambda x, w: (x * w).logsumexp(-1).mean(),
    "Decaying": lambda x, w: (-0.05 + 0.01 * x).cumsum(-1).exp() * w,
    "ShiftFree": lambda x, w: (x + w[:1]).softmax(-1),
    "Oscillating": lambda x, w: (20 * x).sin() + w,
    "Sorting": lambda x, w: (x + w).sort(-1).values,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(e, marks=pytest.mark.long) for e in range(1, 9))]
)
def test_finite_differences_accuse_no_awkward_function(device, dtype, seed):
    torch.manual_seed(seed)
    for name, forward in AWKWARD.items():
        x, w = torch.randn(12, 40).to(device, dtype), torch.randn(40).to(device, dtype)
        kernel = by_autograd(name, forward)
        assert torchrepro.kernel_fault(kernel, x.requires_grad_(), w.requires_grad_()) is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "spoil"),
    [
        (torch.float32, lambda g: g * 1.01),
        (torch.float32, lambda g: g.index_fill(0, torch.tensor(0, device=g.device), 0)),
        (torch.float32, lambda g: g.masked_fill(g > 1, torch.nan)),
        (torch.float16, lambda g: g * 1.03),
        (torch.bfloat16, lambda g: g * 1.1),
        (torch.bfloat16, lambda g: g.roll(1, -1)),
    ],
)
def test_a_gradient_just_past_the_limit_is_found(device, dtype, spoil):
    torch.manual_seed(0)
    x = torch.randn(48, 100).to(device, dtype).requires_grad_()
    fault = torchrepro.kernel_fault(by_autograd("Wave", lambda x: x * x.sin(), spoil), x)
    assert "not its derivative" in fault


def test_surrogate_gradients_are_listed_and_their_lookalikes_are_accused():
    def rounded(x):
        scale = x.abs().max() / 127
        return (x / scale).round() * scale

    meant = {
        function("Round", torch.round, lambda g, x: g): "straight-through",
        function("Sign", torch.sign, lambda g, x: g * (x.abs() < 1)): "straight-through",
        function(
            "Spike", lambda x: (x > 0).float(), lambda g, x: g / (1 + x * x)
        ): "straight-through",
        function("Clamp", lambda x: x.clamp(-1, 1), lambda g, x: g): "straight-through",
        function("Floor", lambda x: (x / 9 + 0.5).floor(), lambda g, x: g): "straight-through",
        function("Bound", torch.relu, lambda g, x: g * ((x > 0) | (g < 0))): "a soft bound",
        function("Reverse", torch.clone, lambda g, x: -0.3 * g): "reversal",
        function("Scale", lambda x: x.view_as(x), lambda g, x: g / 4): "scaling",
        function("Clip", torch.clone, lambda g, x: g.clamp(-0.1, 0.1)): "clipping",
        function("ClippedSine", torch.sin, lambda g, x: (g * x.cos()).clamp(-0.1, 0.1)): "clipping",
    }
    mistaken = [
        function("Relu", torch.relu, lambda g, x: g),
        function("Inverted", torch.relu, lambda g, x: g * (x < 0)),
        function("Double", lambda x: x * 2, lambda g, x: g),
        function("Soft", lambda x: x + 0.2 * x.tanh(), lambda g, x: g),
    ]
    cube = function("Cube", lambda x: x**3, lambda g, x: g)
    torch.manual_seed(0)
    with first_look() as found:
        train(cube, torch.ones(3))
        for each in (*meant, *mistaken, function("Int8", rounded, lambda g, x: g)):
            train(each, torch.randn(8, 32))
    assert named(found).keys() == {each.__name__ for each in (*mistaken, cube)}
    listed = {name: kind for name, (basis, kind) in shown(found).items() if basis == "surrogate"}
    assert listed.items() >= {each.__name__: kind for each, kind in meant.items()}.items()


def test_a_formula_holds_a_kernel_that_equals_it_on_gentler_inputs_and_no_variant_of_it():
    def loss(x, labels, *, cap=None, counts_all=False):
        total = F.cross_entropy(
            x if cap is None else cap * (x / cap).tanh(), labels, reduction="sum"
        )
        return total / (len(labels) if counts_all else (labels >= 0).sum())

    def with_labels(name, **how):
        return function(name, lambda *given: loss(*given, **how), None)

    def attend(q, k, v):
        weights = (q @ k.mT / 4).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    torch.manual_seed(0)
    labels, logits = torch.tensor([3, -100, 0, 7]), torch.randn(4, 9) * 10
    q, k, v = torch.randn(3, 1, 2, 5, 16)
    with first_look() as found:
        with_labels("Plain").apply(logits, labels)
        with_labels("Capped", cap=30).apply(logits, labels)
        with_labels("CountsAll", counts_all=True).apply(logits, labels)
        function("Calm", attend, None).apply(q, k, v)
        function("Overflowing", attend, None).apply(q * 30, k * 30, v)
        function("Clamped", lambda a, b: F.silu(a.clamp(max=7)) * b, None).apply(logits, logits + 1)
    assert named(found) == {"CountsAll": "formula", "Overflowing": "formula"}
    assert shown(found).items() >= {
        ("Plain", ("formula", "cross entropy")),
        ("Calm", ("formula", "attention")),
        ("Capped", ("consistency", None)),
        ("Clamped", ("consistency", None)),
    }


def test_divergences_and_multimodal_rotations_are_held_to_their_formulas():
    def distance(name, slope):
        return function(
            name, lambda p, q: (p - q).abs().sum() / 2, lambda g, p, q: (g * slope(p - q) / 2, None)
        )

    def rotation(name, table):
        def forward(ctx, x, cos, sin, sections):
            cos, sin = (table(each)[:, None] for each in (cos, sin))
            return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

        return type(name, (torch.autograd.Function,), {"forward": staticmethod(forward)})

    def in_sections(table):
        return torch.cat([e[at % 3] for at, e in enumerate(table.split([2, 1, 1] * 2, -1))], -1)

    torch.manual_seed(0)
    q, x, angles = (
        torch.rand(4, 16),
        torch.randn(2, 3, 5, 8),
        torch.randn(3, 2, 5, 4).repeat(1, 1, 1, 2),
    )
    with first_look() as found:
        for each in (distance("Signed", torch.sign), distance("Tied", lambda d: (d > 0) * 2.0 - 1)):
            each.apply(torch.cat([q[:2], torch.rand(2, 16)]).requires_grad_(), q).backward()
        for each in (
            rotation("Sections", in_sections),
            rotation("FirstRow", lambda table: in_sections(table[:, :1])),
            rotation(
                "Interleaved",
                lambda t: torch.stack([t[at % 4 % 3, ..., at] for at in range(8)], -1),
            ),
        ):
            each.apply(x, angles.cos(), angles.sin(), [2, 1, 1])
    assert named(found) == {"Tied": "formula", "FirstRow": "formula"}
    assert shown(found)["Interleaved"] == ("consistency", None)


@pytest.mark.parametrize(
    ("follows", "scale", "is_faulty"), [(False, 1, False), (False, 0.25, True), (True, 0.25, False)]
)
def test_a_penalty_in_the_backward_pass_must_follow_the_scale_of_its_loss(
    follows, scale, is_faulty
):
    penalty = function(
        "Penalty", lambda loss, x: loss.clone(), lambda g, loss, x: (g, x * (g if follows else 1))
    )
    given = (torch.rand(()).requires_grad_(), torch.randn(4, 8).requires_grad_())
    fault = torchrepro.kernel_fault(penalty, *given, upstream=[torch.tensor(float(scale))])
    assert ("not linear" in (fault or "")) if is_faulty else fault is None


def test_a_reference_holds_both_passes_of_a_function_an_operator_and_a_module():
    def plain(x):
        return x * x.sin()

    class Layer(nn.Module):
        def forward(self, x):
            return plain(x) * 1.001

    wave = torch.library.custom_op(
        "kernel_tests::wave",
        lambda x: plain(x) + 1e-3,
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    right, slightly_off = (
        by_autograd("Right", plain),
        by_autograd("Off", plain, lambda g: g * 1.001),
    )
    layer = Layer()
    with first_look() as found:
        for each in (right, slightly_off.apply, wave, layer):
            assert torchrepro.reference(each, plain) is each
        for each in (right, slightly_off):
            train(each, torch.randn(8, 32))
        wave(torch.randn(8, 32))
        layer(torch.randn(8, 32))
    assert named(found) == dict.fromkeys(["Off", "wave", "Layer"], "reference")
    assert shown(found)["Right"] == ("reference", "plain")
    assert "forward" not in vars(layer)
    with pytest.raises(TypeError, match="the reference must be callable"):
        torchrepro.reference(right, 3)


def test_a_custom_operators_backward_and_its_declared_writes_are_checked():
    def cube(factor):
        @torch.library.custom_op(f"kernel_tests::cube{factor}", mutates_args=())
        def made(x: torch.Tensor) -> torch.Tensor:
            return x**3

        made.register_autograd(
            lambda ctx, g: g * factor * ctx.saved_tensors[0] ** 2,
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
        return made

    @torch.library.custom_op("kernel_tests::add_sine", mutates_args=["total"])
    def add_sine(total: torch.Tensor, x: torch.Tensor) -> None:
        total += x.sin()

    total, kernels = torch.zeros(3), [cube(3), cube(2)]
    with first_look() as found:
        for each in kernels:
            train(each, torch.randn(8, 32))
        add_sine(total, torch.ones(3))
    assert named(found) == {"cube2": "derivative"}
    assert shown(found).keys() == {"cube3", "cube2", "add_sine"}
    assert torch.equal(total, torch.ones(3).sin())


def test_results_that_change_from_call_to_call_are_found():
    class Racy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + random.SystemRandom().random()

    assert "called again" in torchrepro.kernel_fault(Racy, torch.randn(8))


CALLS = []


def test_what_has_side_effects_is_never_run_twice(capsys, tmp_path):
    state, cache, distributed = torch.zeros(1), {}, torch.distributed

    def reduced(g, x):
        distributed.all_reduce(g := g.clone())
        return g

    kernels = [
        function("Logs", lambda x: x * 2, lambda g, x: CALLS.append(1) or g * 2),
        function("Prints", lambda x: print("once") or x * 2, lambda g, x: g * 2),
        function("Counts", lambda x: x * 2, lambda g, x: state.add_(1) * 0 + g * 2),
        function("Reduces", lambda x: x * 1, reduced),
        function("Caches", lambda x: x * cache.setdefault("factor", 2), lambda g, x: g * 2),
    ]
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with first_look() as found:
            for each in kernels * 2:
                train(each, torch.ones(3))
    finally:
        distributed.destroy_process_group()
    assert (len(CALLS), state.item(), capsys.readouterr().out) == (2, 2, "once\n" * 2)
    gaps = {e["operator"]: e["why"] for e in found["coverage"]["unchecked"] if e["gap"]}
    effects = dict.fromkeys(["Logs", "Prints", "Counts", "Reduces"], "side_effect")
    assert gaps == {**effects, "allreduce_": "collective"}


class Dropping(torch.autograd.Function):
    """It draws, works in place, and uses its upstream gradient's memory."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.keeps = torch.rand_like(x) > 0.3
        return x.mul_(ctx.keeps)

    @staticmethod
    def backward(ctx, g):
        return g.mul_(ctx.keeps)


@pytest.mark.parametrize("device", DEVICES)
def test_the_program_is_undisturbed_and_later_steps_run_no_kernel_again(device, monkeypatch):
    wave = by_autograd("Wave", lambda x: x * x.sin())

    class Model(nn.Linear):
        def forward(self, x):
            y = Dropping.apply(super().forward(x))
            y = checkpoint(lambda y: wave.apply(y.tanh()), y, use_reentrant=False)
            return checkpoint(wave.apply, y, use_reentrant=True)

    def run(steps):
        torch.manual_seed(0)
        model = Model(8, 8, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(steps):
            model(torch.randn(4, 8, device=device)).square().mean().backward()
            optimizer.step()
            runs.append(len(reruns))
        return model.weight.tolist(), model.weight._version, torch.rand(2, device=device).tolist()

    reruns, runs, original = [], [], KernelCall.run
    alone = run(6)
    monkeypatch.setattr(KernelCall, "run", lambda *a, **k: reruns.append(1) or original(*a, **k))
    with first_look() as found:
        assert run(6) == alone
    assert found["status"] == 0 and shown(found).keys() == {"Dropping", "Wave"}
    assert 0 < runs[-5] == runs[-1]


def test_a_backward_pass_that_first_runs_late_is_judged_or_else_a_gap():
    wrong = function("Wrong", torch.sin, lambda g, x: g)

    class Model(nn.Linear):
        def forward(self, x):
            return wrong.apply(super().forward(x))

    def run(backwards):
        model = Model(4, 4)
        with first_look() as found:
            for step in range(8 + backwards):
                y = model(torch.randn(2, 4))
                if step >= 8:
                    y.sum().backward()
        return found

    assert run(0)["status"] == 0
    assert reasons(run(1))["Wrong"] == "unfinished"
    assert named(run(2)) == {"Wrong": "derivative"}


@pytest.mark.parametrize("wraps", [False, True])
def test_a_call_too_large_to_copy_is_held_to_its_first_and_last_rows(wraps, monkeypatch):
    def read(x):
        """As with offsets of 15 bits."""
        at = torch.arange(x.numel())
        return x.flatten()[at % 2**15 if wraps else at].view(x.shape)

    kernel = function("Wide", lambda x: read(x).sin(), lambda g, x: g * read(x).cos())
    summing = by_autograd("Summing", lambda x, w: x * w)
    monkeypatch.setattr(placing, "fits", lambda elements, device: elements < 2**15)
    with first_look() as found:
        train(kernel, torch.randn(1, 1100, 32))
        train(summing, torch.randn(1100, 32), torch.randn(32))
    assert named(found) == ({"Wide": "rows"} if wraps else {})
    assert "Wide" in shown(found) and reasons(found)["Summing"] == "too_large"


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_kernels_in_a_compiled_region_are_judged_and_so_is_the_region(device):
    def wave(factor):
        class Wave(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x.sin()

            @staticmethod
            def backward(ctx, g):
                (x,) = ctx.saved_tensors
                return g * (x.sin() + factor * x * x.cos())

        return Wave

    @torch.library.custom_op("kernel_tests::first_rows", mutates_args=())
    def as_rows(x: torch.Tensor) -> torch.Tensor:
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    as_rows.register_fake(lambda x: x.new_empty(x.shape))

    def careless(graph, inputs):
        return torch._dynamo.disable(lambda *given: [each * 1.03 for each in graph(*given)])

    def check(region, backend="aot_eager", learns=True):
        torch._dynamo.reset()
        x = torch.randn(6, 16, device=device)
        with first_look() as found:
            compiled = torch.compile(region, backend=backend, fullgraph=True)
            train(compiled, x) if learns else compiled(x)
        return found["status"], named(found)

    right, wrong = wave(1), wave(0.9)
    assert check(lambda x: right.apply(x * 2).tanh()) == (0, {})
    assert check(lambda x: wrong.apply(x * 2).tanh()) == (1, {"Wave": "derivative"})
    assert check(lambda x: right.apply(x * 2).tanh(), careless) == (1, {"torch.compile": None})
    assert check(lambda x: as_rows(x * 2), learns=False) == (0, {})
    assert check(lambda x: as_rows(x.t() * 2), learns=False) == (1, {"first_rows": "layout"})


@pytest.mark.parametrize("scale", [0, 1e-7, 6e4, torch.inf])
def test_an_upstream_gradient_out_of_float16s_range_neither_accuses_nor_hides(scale):
    torch.manual_seed(0)
    x, upstream = torch.randn(8, 32).half().requires_grad_(), [(torch.rand(8, 32) * scale).half()]
    right, wrong = (by_autograd("Cube", lambda x: x**3, e) for e in (torch.clone, torch.neg))
    assert torchrepro.kernel_fault(right, x, upstream=upstream) is None
    assert "not its derivative" in torchrepro.kernel_fault(wrong, x, upstream=upstream)


def test_an_input_that_is_also_handed_on_makes_no_surrogate():
    class WithResidual(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin(), x.clone()

        @staticmethod
        def backward(ctx, g, residual):
            return g + residual

    assert "derivative" in torchrepro.kernel_fault(WithResidual, torch.randn(9, requires_grad=True))


@pytest.mark.long
def test_torchvisions_compiled_operators_are_judged_and_sound():
    from torchvision import ops

    torch.manual_seed(0)
    corners = torch.rand(5, 2) * 8
    boxes = torch.cat([corners, corners + 3 + torch.rand(5, 2)], 1)
    with first_look() as found:
        ops.nms(boxes, torch.rand(5), 0.99)
        train(lambda x: ops.roi_align(x, [boxes], 3), torch.randn(1, 2, 12, 12))
        train(lambda x: ops.roi_pool(x, [boxes], 3), torch.randn(1, 2, 12, 12))
        train(ops.deform_conv2d, *map(torch.randn, [(2, 3, 7, 7), (2, 18, 5, 5), (4, 3, 3, 3)]))
    assert found["status"] == 0
    assert shown(found).keys() == {"nms", "roi_align", "roi_pool", "deform_conv2d"}


def test_a_backward_formula_whose_forward_was_not_shown_whole_is_a_gap():
    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: g)

    sine = torch.library.custom_op(
        "kernel_tests::sine", lambda x: x.sin(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    sine.register_autograd(lambda ctx, g: g * 1)
    y = sine(torch.ones(3, requires_grad=True))
    with first_look() as found:
        y.sum().backward()
        torch.func.grad(Sine.apply)(torch.tensor(1.0))
    gaps = {name for name, why in reasons(found).items() if why == "custom_backward"}
    assert gaps == {"Sine", "kernel_tests_sine_default"}


class GradientInPlace(torch.autograd.Function):
    """As fused losses do, it leaves its gradient in its input's memory, and hands that back."""

    @staticmethod
    def forward(ctx, x):
        loss = x.pow(4).sum()
        ctx.save_for_backward(x.data.pow_(3).mul_(4))
        return loss

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].mul_(g)


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_overwritten_input_is_a_fault_in_any_step_only_if_something_wants_it(is_saved):
    with first_look() as found:
        for _ in range(3):
            y = torch.randn(4, 5, requires_grad=True).tanh()
            GradientInPlace.apply(y if is_saved else y.clone()).backward()
    assert named(found) == ({"GradientInPlace": "overwrites"} if is_saved else {})
    assert found["status"] == is_saved


class SetColumn(torch.autograd.Function):
    """As solvers of differential equations do, it fills a buffer whose other columns are saved."""

    @staticmethod
    def forward(ctx, buffer, values, at):
        ctx.at = int(at)
        buffer.data[:, ctx.at] = values
        return buffer

    @staticmethod
    def backward(ctx, g):
        rest = g.clone()
        rest[:, ctx.at] = 0
        return rest, g[:, ctx.at], None


@pytest.mark.parametrize(
    ("index", "count", "fault"),
    [(int, 2, {"SetColumn": "overwrites"}), (torch.tensor, 3, {"mul": "stale_saved"})],
)
@pytest.mark.parametrize("ahead", [0, 1])
def test_filling_a_buffer_is_a_fault_only_if_what_changes_was_saved(index, count, fault, ahead):
    with first_look() as found:
        weight, buffer, loss = torch.randn(4, 1, requires_grad=True), torch.ones(4, 5), 0
        for at in range(count):
            buffer = SetColumn.apply(buffer, weight[:, 0].sin(), index(at))
            loss = loss + (buffer[:, : at + 1 + ahead] * weight).sum()
        loss.backward()
    assert named(found) == (fault if ahead else {})
    assert found["status"] == ahead


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_soft_cap_that_only_the_gradient_shows_is_no_fault(dtype):
    class Capped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels, cap):
            capped = (x.float() / cap).tanh()
            chances = (cap * capped).softmax(-1) - F.one_hot(labels, x.shape[-1])
            ctx.gradient = chances * (1 - capped**2) / len(x)
            return F.cross_entropy(cap * capped, labels).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.gradient, None, None

    torch.manual_seed(0)
    x, labels = (torch.randn(6, 50) * 3).to(dtype).requires_grad_(), torch.randint(50, (6,))
    for cap in (20.0, 30.0, 300.0, 600.0):
        assert torchrepro.kernel_fault(Capped, x, labels, cap) is None


def test_a_product_that_accumulates_in_its_addend_is_judged():
    total, a = torch.randn(2, 4, 4)
    with first_look() as found:
        torch.addmm(total, a, a, out=total)
    assert (found["status"], found["coverage"]["checked"]) == (0, 1)
    with first_look() as found:
        torch.addmm(total, a, total, out=total)
    assert reasons(found) == {"addmm": "overlap"}


def test_a_foreach_kernel_that_raises_its_own_versions_is_not_counted_twice():
    """CUDA's fast path does, and the slow path inside a mode does not."""
    own, left = torch.ones(1), torch.ones(1)
    operator = torch.ops.aten._foreach_add_.Scalar
    isolation.counting_writes(operator, [[own, left]], lambda: own.add_(1))
    assert (own._version, left._version) == (1, 1)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_batch_may_be_any_axis_of_another_argument(is_faulty):
    def shifted(x, angles):
        return (x + (angles[:, :1] if is_faulty else angles).sum(0)).sin()

    given = torch.randn(2, 5, 8), torch.randn(3, 2, 5, 8)
    fault = torchrepro.kernel_fault(function("Shifted", shifted, None), *given)
    assert "another place of the batch" in fault if is_faulty else fault is None


@pytest.mark.parametrize("second", [slice(1, None), slice(None)])
def test_unwritten_rows_are_followed_after_a_run_in_which_they_were_masked(second):
    def padded(x):
        y = torch.empty_like(x)
        y[1:] = x[1:]
        return y

    kernel = function("Padded", padded, None)
    with first_look() as found:
        for rows in (slice(1, None), second):
            kernel.apply(torch.randn(3, 4))[rows].sum().item()
    assert named(found) == ({} if second.start else {"Padded": "unwritten"})


def test_a_backward_pass_of_its_own_never_reaches_the_programs_weights_twice():
    weight, arrived = torch.ones(3, requires_grad=True), []
    weight.register_hook(arrived.append)

    def backward(g, x):
        with torch.enable_grad():
            (weight * x.detach()).backward(g)
        return g * weight

    with first_look() as found:
        train(function("Recomputes", lambda x: weight * x, backward), torch.randn(3))
    assert (len(arrived), reasons(found)["Recomputes"]) == (1, "side_effect")


def test_a_column_of_floats_that_points_at_rows_excuses_them_and_no_other_does():
    def pick(x, boxes):
        return x[boxes[:, 0].long()] * boxes[:, 1:2]

    x, scales = torch.randn(2, 8), torch.rand(2, 2)
    boxes = torch.cat([torch.arange(2.0)[:, None], scales], 1)
    assert torchrepro.kernel_fault(function("Pick", pick, None), x, boxes) is None
    first_row = function("FirstRow", lambda x, boxes: x * boxes[:1, 1:2], None)
    assert "row" in torchrepro.kernel_fault(first_row, x, boxes + 0.5)


def test_spikes_and_a_value_computed_outside_are_surrogates_and_a_mask_excuses_nothing():
    def with_a_step(name, backward):
        members = {
            "forward": staticmethod(lambda ctx, x: ((x > 0).float(), x * 2)),
            "backward": staticmethod(lambda ctx, step, smooth: backward(step, smooth)),
        }
        return type(name, (torch.autograd.Function,), members)

    x = torch.randn(8, 32, requires_grad=True)
    assert torchrepro.kernel_fault(with_a_step("Neuron", lambda a, b: a / 4 + 2 * b), x) is None
    assert "derivative" in torchrepro.kernel_fault(with_a_step("Masked", lambda a, b: 3 * b), x)
    attached = function("Attached", lambda value, x: value.clone(), lambda g, _, x: (None, g * x))
    assert torchrepro.kernel_fault(attached, torch.tensor(2.0), x) is None


def test_a_kernel_with_a_record_of_options_or_a_cache_is_judged_and_leaves_them_alone():
    @dataclasses.dataclass
    class Options:
        scales: torch.Tensor
        calls: int = 0

    kept, logs = {}, {}

    def scaling(name, slope, counts=False):
        def forward(ctx, x, options):
            ctx.options, kept[name, len(x)] = options, x
            options.calls += counts
            if name == "Logs":
                logs.setdefault(name, []).append(len(x))
            return x * options.scales

        backward = staticmethod(lambda ctx, g: (g * ctx.options.scales * slope, None))
        return type(
            name,
            (torch.autograd.Function,),
            {"forward": staticmethod(forward), "backward": backward},
        )

    x, options = torch.randn(8, 32, requires_grad=True), Options(torch.rand(8, 1))
    with first_look() as found:
        for each in (
            scaling("Sound", 1),
            scaling("Steep", 1.1),
            scaling("Counts", 1, True),
            scaling("Logs", 1),
        ):
            each.apply(x, options).sin().sum().backward()
    assert named(found) == {"Steep": "derivative"} and "Sound" in shown(found)
    assert {e["operator"] for e in found["coverage"]["unchecked"] if e["gap"]} == {"Counts", "Logs"}
    assert logs == {"Logs": [8]} and options.calls == 1
    assert len(kept) == 4 and all(each is x for each in kept.values())


def test_a_call_whose_twin_alone_gets_a_gradient_is_judged_as_the_backward_pass_ends():
    steep = by_autograd("Steep", torch.sin, lambda each: each * 1.1)
    with first_look() as found:
        _unused, used = (steep.apply(torch.randn(4, 8, requires_grad=True)) for _ in range(2))
        used.sum().backward()
    assert named(found) == {"Steep": "derivative"}


def test_a_running_sum_into_its_own_input_is_judged():
    x = torch.randn(4, 8)
    with first_look() as found:
        torch.cumsum(x, -1, out=x)
    assert found["status"] == 0 and found["coverage"]["checked"]


def test_a_function_that_breaks_a_graph_runs_and_is_judged():
    def square(x):
        return x * x if x.sum() != 0 else x.clone()

    kernel = function("Branching", square, lambda g, x: 3 * x * g)
    with first_look() as found:
        step = torch.compile(lambda x: kernel.apply(x + 1).sum(), backend="eager")
        step(torch.randn(4, requires_grad=True)).backward()
    assert named(found) == {"Branching": "derivative"}
