"""Healthy programs that a watch can easily disturb. Each gives a value, which must not change."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import traceback
import warnings

import torch
from torch import nn
from torch.nn import functional as F

PROGRAMS = {}
LIBRARY = torch.library.Library("delicate", "DEF")


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def bits(*tensors):
    tensors = [torch.view_as_real(each) if each.is_complex() else each for each in tensors]
    return [[value.hex() for value in each.flatten().tolist()] for each in tensors]


@program
def kernels_that_skip_work_without_a_gradient():
    x = torch.randn(7, 7)
    linalg = torch.linalg
    return bits(linalg.svdvals(x), linalg.eigvalsh(x + x.T), linalg.norm(x, 2), x.norm("nuc"))


@program
def the_gradient_of_a_quantile_among_ties():
    x = torch.randint(3, (8, 40)).float().requires_grad_()
    return bits(*torch.autograd.grad(x.quantile(0.3, 1).sum(), x))


@program
def gradients_with_a_quick_formula():
    x = torch.randn(9, 5, requires_grad=True)
    return bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (x.prod(0), x.cumprod(1))))


@program
def a_kernel_that_conjugates_inside():
    return bits(torch.linalg.pinv(torch.randn(5, 3, dtype=torch.complex64)).resolve_conj())


@program
def a_custom_operator_under_autocast():
    LIBRARY.define("square(Tensor x) -> Tensor")
    LIBRARY.impl("square", lambda x: x @ x, "CPU")
    with torch.autocast("cpu"):
        return str(torch.ops.delicate.square(torch.eye(2)).dtype)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.noise = torch.rand_like(x)
        return x * context.noise

    @staticmethod
    def backward(context, gradient):
        return gradient.mul_(context.noise)


@program
def a_custom_function_that_draws_and_overwrites():
    x = torch.randn(3, 4, requires_grad=True)
    Noisy.apply(x).square().sum().backward()
    return bits(x.grad, torch.rand(1)), x._version


@program
def an_argument_that_torch_does_not_hand_to_modes():
    options = {"weight": torch.rand(4)} if torch.__version__ >= "2.6" else {}
    return bits(F.l1_loss(torch.randn(4), torch.randn(4), **options))


@program
def tracing():
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch._subclasses.FakeTensorMode():
        shape = (torch.ones(2, 3) * 2).shape
    traced = make_fx(lambda y: y.cos() * 2, tracing_mode="fake")(torch.ones(2))
    return list(shape), traced.code, torch.fx.symbolic_trace(lambda y: torch.exp(y) + y).code


@program
def unusual_modules():
    @dataclasses.dataclass
    class Unhashable(nn.Module):
        def __post_init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(2)

        def forward(self, x):
            return self.layer(x)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frozen = torch.jit.freeze(torch.jit.trace(nn.Linear(3, 2).eval(), torch.ones(3)))
        return bits(Unhashable()(torch.ones(3)), frozen(torch.ones(3)))


@program
def swapped_parameters():
    model = nn.Linear(2, 2).requires_grad_(False)
    model(torch.ones(2))
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.eye(2)))
    return model.weight.tolist()


@program
def subclasses():
    asked = []

    class Curious(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            asked.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    made = [torch.ones(2).as_subclass(Curious), Curious(torch.ones(2))]
    return [type(nn.Linear(2, 2)(each.exp())).__name__ for each in made], asked


@program
def device_blocks():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with torch.no_grad(), torch.device("meta"):
        for _ in range(6):
            model(x)
    torch.set_default_device("meta")
    with torch.no_grad():
        model(x)
    inside = torch.ones(1).device.type
    torch.set_default_device(None)
    return inside, torch.ones(1).device.type


@program
def transforms():
    x = torch.randn(2, dtype=torch.float64, requires_grad=True)
    is_right = torch.autograd.gradcheck(torch.tanh, (x,), check_batched_grad=True)
    slopes = torch.func.vmap(torch.func.grad(torch.tanh))(x.detach())
    return is_right, bits(slopes, torch.func.functionalize(nn.Linear(2, 1))(torch.ones(2)))


@program
def tensors_for_bounds():
    x = torch.randn(9, requires_grad=True)
    return bits(x[torch.tensor(2) : torch.tensor([5])[0]] * 2)


@program
def places_of_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.ones(1).var()
        F.mse_loss(torch.ones(2, 1), torch.ones(2))
        nn.Softmax()(torch.ones(2))
    return [(os.path.basename(each.filename), each.lineno) for each in caught]


@program
def the_traceback_of_a_caught_error():
    try:
        nn.Sequential(nn.LayerNorm(3))(torch.ones(2))
    except RuntimeError:
        return traceback.format_exc() if sys.version_info >= (3, 11) else None


@program
def a_script_that_updates_a_view():
    unit = torch.jit.CompilationUnit("def bump(x):\n    return x.exp().view(-1).add_(1)\n")
    return bits(unit.bump(torch.ones(2, 2, requires_grad=True)))


@program
def a_trace_that_computes_with_sizes():
    class Fold(nn.Module):
        def forward(self, x):
            return x.reshape(x.shape[0] // 2, -1).sin()

    x = torch.ones(8, 2)
    traced = torch.jit.trace(nn.Sequential(Fold(), Fold()), x, check_trace=False)
    return [bits(traced(x)) for _ in range(3)], str(traced.inlined_graph).count("Constant")


@program
def a_profile():
    model, x = nn.Linear(3, 3), torch.ones(2, 3)
    for is_profiled in (False, True):
        with torch.profiler.profile() if is_profiled else contextlib.nullcontext() as profile:
            model(x).tanh().sum().backward()
    return sorted((each.key, each.count) for each in profile.key_averages())


@program
def a_signal_whose_handler_raises():
    """It rings inside the judge, which takes any error for its own, and at each border of it."""
    states = []

    def ring(*_):
        states.append(torch.is_grad_enabled())
        raise TimeoutError

    def work_until_it_rings(attempt):
        for size in range(100_000):
            torch.ones(size % 50 + 2, 7 + attempt % 3).cumsum(0)
            assert len(states) == attempt

    before = signal.signal(signal.SIGALRM, ring)
    is_installed = signal.getsignal(signal.SIGALRM) is ring
    for attempt in range(2000):
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.02 if attempt < 3 else 1e-4 + attempt * 1e-7)
            work_until_it_rings(attempt)
    signal.signal(signal.SIGALRM, before)
    return is_installed, len(states), all(states)


def dear(function):
    """It imports the compiler or starts a process group, so only `--long` runs it."""
    return program(function) if "all" in sys.argv else function


@dear
def a_higher_order_operator():
    x = torch.randn(3, requires_grad=torch.__version__ >= "2.6")
    y = torch.ops.higher_order.cond(x.sum() > 0, lambda a: (a.exp(),), lambda a: (-a,), (x,))[0]
    return bits(y, *(torch.autograd.grad(y.sum(), x) if x.requires_grad else ()))


@dear
def a_side_effect_in_a_subgraph():
    runs = []

    @torch.library.custom_op("delicate::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x + 1

    note.register_fake(torch.empty_like)

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return torch.ops.delicate.note(x)

        @staticmethod
        def backward(context, gradient):
            return gradient

    torch.compile(lambda x: Noting.apply(-x), backend="aot_eager")(
        torch.ones(2, requires_grad=True)
    )
    return runs


@dear
def sharded_parameters():
    if torch.__version__ < "2.9":  # Before that, FSDP2 needs a GPU.
        return None
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    model = fully_shard(nn.Linear(3, 3), mesh=distributed.init_device_mesh("cpu", (1,)))
    model(torch.ones(2, 3)).square().sum().backward()
    found = bits(model.weight.grad.to_local())
    distributed.destroy_process_group()
    return found


@dear
def export():
    model, x = nn.Linear(3, 2), torch.ones(1, 3)
    graphs = [torch.export.export(model, (x,), strict=each).graph for each in (False, True)]
    return [(str(each), [node.stack_trace for node in each.nodes]) for each in graphs]


if __name__ == "__main__":
    results = {}
    for name, run in PROGRAMS.items():
        torch.manual_seed(0)
        results[name] = run()
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
