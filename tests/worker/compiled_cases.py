"""Compiled cases. Each docstring is the outcome and a phrase of the record that it must get.

Most share the kernel of `double`, since each new one costs a C++ build.
"""

import time

import torch
from torch import nn
from torch._inductor import config
from torch.nn import functional as F

from torchrepro import Tolerance, case


def double(x):
    return x * 2


def stepping(run, *inputs):
    return lambda: {"y": run(*(each.clone() for each in inputs))}


def planting(fault):
    """A compiler backend that is right, but for what `fault` does to a graph's results."""
    return lambda graph, _: lambda *inputs: fault(list(inputs), list(graph(*inputs)))


@case(compiled=True)
def function(make):
    """pass: cpp_fused|triton_poi_fused"""
    return stepping(make.compile(double), make.randn(8))


@case()
def whole_step(make):
    """pass: 'inductor'"""
    x = make.randn(8)
    return lambda: {"y": double(x)}


@case(compiled=True, env={"TORCHINDUCTOR_FX_GRAPH_CACHE": "1"})
def stored_graph(make):
    """pass: 'inductor'"""
    x = make.randn(8)
    if make.compiler:
        torch.compile(double)(x)
        torch._dynamo.reset()
    return stepping(make.compile(double), x)


@case(compiled=True)
def only_extern(make):
    """pass: backend=\\('inductor-extern',\\)"""
    return stepping(make.compile(lambda x: x @ x), make.randn(4, 4))


@case(compiled=True)
def module_with_state(make):
    """pass: grad_weight"""
    norm = make.compile(make.module(nn.BatchNorm1d(4)), dynamic=True)
    x = make.randn(9, 4)

    def step():
        y = norm(x)
        return {"y": y, **make.grads(y, norm)}

    return step


@case(compiled=True)
def graph_break(make):
    """pass: graph_breaks=.*graph_break"""

    def broken(x):
        x = double(x)
        torch._dynamo.graph_break()
        return double(x)

    return stepping(make.compile(broken), make.randn(8))


@case(compiled=True)
def half_intermediates_and_dropout(make):
    """pass: random, so only"""
    x = make.randn(64, dtype=torch.bfloat16)

    def mix(x):
        x.add_(30).sub_(30)
        return {"y": (x + 10) - 10, "dropped": F.dropout(x)}

    run = make.compile(mix)
    return lambda: run(x.clone())


@case(compiled=True)
def never_compiles(make):
    """skip: nothing was compiled"""
    return stepping(double, make.randn(8))


@case(compiled=True)
def one_frame_is_skipped(make):
    """skip: <lambda> ran eagerly"""
    hidden = torch._dynamo.disable(double)
    good, skipped = make.compile(double), make.compile(lambda x: hidden(x))
    return stepping(lambda x: skipped(good(x)), make.randn(8))


@case(compiled=True)
def dynamo_is_off(make):
    """skip: double ran eagerly"""
    torch._dynamo.config.disable = True
    return stepping(make.compile(double), make.randn(8))


@case(compiled=True)
def recompiled_too_often(make):
    """skip: recompiled too often"""
    torch._dynamo.config.cache_size_limit = 1
    run, x = make.compile(double), make.randn(8)
    return lambda: {"y": run(x), "z": run(x.view(2, 4))}


@case(compiled=True)
def error_is_suppressed(make):
    """skip: was suppressed"""
    torch._dynamo.config.suppress_errors = True

    def backend(graph, inputs):
        assert inputs[0].dim() == 1
        return graph.forward

    run, x = make.compile(double, backend=backend), make.randn(8)
    return lambda: {"y": run(x), "z": run(x.view(2, 4))}


@case()
def double_backward(make):
    """skip: double backward"""
    x = make.randn(8, requires_grad=True)

    def step():
        grad = make.grads(x * x, [x], create_graph=True)["grad_0"]
        return make.grads(grad, [x])

    return step


@case(devices="cpu")
def catches_an_error(make):
    """skip: catches an operator's error"""
    x, place = make.randn(8), make.tensor([9])

    def step():
        try:
            return {"y": x[place]}
        except IndexError:
            return {"y": double(x)}

    return step


@case(compiled=True, devices="cpu")
def no_cpp_compiler(make):
    """skip: install g\\+\\+"""
    return stepping(make.compile(double, options={"cpp.cxx": ("no-such-g++",)}), make.randn(8))


@case(compiled=True, devices="cpu")
def invalid_cpp(make):
    """error: signature=.compiling failed: CppCompileError: [^/]*compile[^/]*, message"""
    config.cpp.inject_relu_bug_TESTING_ONLY = "compile_error"
    return stepping(make.compile(lambda x: x.relu()), make.randn(8))


@case(compiled=True)
def wrong_lowering(make):
    """wrong: y off by"""
    config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
    config.triton.inject_relu_bug_TESTING_ONLY = "accuracy"
    return stepping(make.compile(lambda x: (x * 2).relu() + 1), make.randn(8))


@case(compiled=True)
def fourth_call_after_slow_ones(make):
    """wrong: a later one was not"""
    calls = []

    def fault(_, results):
        calls.append(time.sleep(1.1 if not calls else 0.15))
        return [results[0] + (len(calls) == 4)]

    return stepping(make.compile(double, backend=planting(fault)), make.randn(8))


@case(compiled=True)
def input_is_overwritten(make):
    """wrong: argument_0 off by"""

    def fault(inputs, results):
        inputs[0][3] = 0
        return results

    return stepping(make.compile(double, backend=planting(fault)), make.randn(8))


def scaling_its_input(make, factor):
    def fault(inputs, results):
        inputs[0].mul_(factor)
        return results

    return stepping(make.compile(double, backend=planting(fault)), make.randn(8))


@case(compiled=True, tolerance={"y": Tolerance(0.01, "a test")})
def input_is_off_beyond_any_tolerance(make):
    """wrong: argument_0 off by"""
    return scaling_its_input(make, 1.5)


@case(compiled=True, tolerance={"y": Tolerance(0.01, "a test")})
def input_is_off_within_a_tolerance(make):
    """pass: checked=False.*may be meant for it"""
    return scaling_its_input(make, 1.001)


@case(compiled=True)
def mutation_is_lost(make):
    """wrong: argument_0 off by"""

    def backend(graph, _):
        return lambda x: graph(x.clone())

    return stepping(make.compile(lambda x: x.add_(1) * 2, backend=backend), make.randn(8))


@case(compiled=True)
def copy_becomes_a_view(make):
    """wrong: result has the wrong aliasing: it shares memory with argument_0"""
    run = make.compile(lambda x: x.clone(), backend=planting(lambda inputs, _: inputs))
    return stepping(run, make.randn(8))


@case(compiled=True)
def views_become_copies(make):
    """wrong: it shares no memory with result_0"""

    def pair(x):
        y = double(x)
        return y, y[:4]

    run = make.compile(pair, backend=planting(lambda _, found: [each.clone() for each in found]))
    return stepping(lambda x: run(x)[0], make.randn(8))
