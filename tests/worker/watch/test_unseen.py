"""Work is followed wherever it can be, and is otherwise named as a gap with its line."""

from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch import nn

from checking_support import first_look
from torchrepro.worker.observers.checker import sampling
from torchrepro.worker.watch import pace

PROGRAMS = Path(__file__).with_name("elusive_programs.py")


def gaps(found):
    """By operator, the comment that ends its line."""
    lines = PROGRAMS.read_text().splitlines()
    return {
        each["operator"]: lines[int(each["line"].rpartition(":")[2]) - 1].partition("  # ")[2]
        for each in found["coverage"]["unchecked"]
        if each["gap"]
    }


def names(found):
    return [each["operator"] for each in found["coverage"]["unchecked"] if each["gap"]]


def test_threads_children_branches_and_formulas(stack):
    parts = ("threads", "late_branches", "custom_backward", "profiled", "children")
    result, found = stack.check(PROGRAMS, *parts)
    assert (result.status, found["ending"]) == (125, "ran to its end")
    assert gaps(found) == {
        **dict.fromkeys(["in_the_main_thread", "in_an_older_pool", "in_a_late_branch"], ""),
        "thread": "older thread",
        "Double": "custom backward",
        "torch.profiler": "profiled",
        "python": "isolated",
    }


@pytest.mark.long
def test_the_compilers_surroundings(stack):
    parts = ("threads", "after_a_compiled_call", "between_graphs", "higher_order")
    _, found = stack.check(PROGRAMS, *parts)
    assert gaps(found).items() >= {"after_a_compiled_call": "", "cond": "higher order"}.items()
    is_seen = Version(found["stack"]["torch"]) >= Version("2.12")
    assert ("between_graphs" in gaps(found)) == is_seen
    assert gaps(found).get("torch.compile") == (None if is_seen else "graph break")


@pytest.mark.long
def test_a_wrong_compiled_graph_is_found(stack):
    body = """\
    import torch
    def careless(graph, inputs):
        return torch._dynamo.disable(lambda *given: [each * 1.03 for each in graph(*given)])
    x = torch.randn(64)
    torch.compile(lambda x: x.cos() * 3)(x)
    torch.compile(lambda x: x.sin() * 3, backend=careless)(x)
    """
    result, found = stack.check(stack.project.write("compiled.py", body))
    assert (result.status, found["ending"]) == (1, "ran to its end")
    assert [each["line"] for each in found["findings"]] == ["compiled.py:6"]


@pytest.mark.long
def test_a_function_compiled_ahead_of_time_runs_and_is_a_gap(stack):
    body = """\
    import torch
    def double(x):
        return x.sin() * 2
    x = torch.ones(2).exp()
    if torch.__version__ >= "2.10":
        torch._dynamo.config.enable_aot_compile = True
        compiled = torch.compile(double, fullgraph=True)
        compiled.aot_compile(((x,), {})).save_compiled_function("saved")
        torch.compiler.load_compiled_function(open("saved", "rb"))(x)
    """
    _, found = stack.check(stack.project.write("ahead.py", body))
    assert found["ending"] == "ran to its end"
    assert names(found) == ["aot_compile"] * (Version(found["stack"]["torch"]) >= Version("2.10"))


@pytest.mark.parametrize("late", ["layer", "function"])
def test_a_late_branch_is_noticed_where_quiet_steps_can_afford_no_mode(late, monkeypatch):
    class Model(nn.Linear):
        def forward(self, x, is_late):
            y = super().forward(x)
            return y if not is_late[0] else self.rare(y) if late == "layer" else y.sinh()

    class Rare(nn.Module):
        def forward(self, x):
            return x + torch.ops.late.zeros(x.detach())

    monkeypatch.setattr(pace, "_GRACE_S", -1)
    monkeypatch.setattr(sampling, "CPU", sampling.Budget(0, 0))
    model, x = Model(2, 2), torch.ones(2)
    model.rare = Rare()
    with torch.library._scoped_library("late", "DEF") as library:
        library.define("zeros(Tensor x) -> Tensor")
        library.impl("zeros", torch.zeros_like, "CPU")
        with first_look() as found:
            for step in range(12):
                model(x, [step // 10]).sum().backward()
    seen = [*names(found), *(each["operator"] for each in found["kernels"])]
    assert seen == ["zeros" if late == "layer" else "SinhBackward0"]


@pytest.mark.gpu
def test_an_older_graphs_replay_and_a_fused_script_are_gaps():
    @torch.jit.script
    def fusable(x):
        return (x * 2 + 1).tanh() * x

    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.exp()
    with first_look() as found:
        graph.replay()
        for _ in range(4):
            fusable(x)
    assert names(found) == ["CUDA graph", "fusable"]


@pytest.mark.long
def test_an_extension_and_a_compiled_package_are_gaps(project):
    body = """\
    import shutil, torch, torch._inductor
    from torch.utils import cpp_extension
    source = "void clear(at::Tensor x) { *x.data_ptr<float>() = 0; }"
    x = torch.ones(2)
    cpp_extension.load_inline("mine", source, functions="clear", build_directory=".").clear(x)
    exported = torch.export.export(torch.nn.Tanh(), (x,))
    path = torch._inductor.aoti_compile_and_package(exported)
    torch._inductor.aoti_load_package(shutil.copy(path, "other.pt2"))(x)
    """
    result = project.cli("check", "--", project.write("outside.py", body))
    assert result.status == 125
    assert all(each in result.out for each in ("mine.clear", "outside.py:5", "outside.py:8"))


@pytest.mark.long
def test_the_thread_that_imported_torch_may_end(stack, monkeypatch):
    """Freed memory is overwritten at once, so that a use of its thread state crashes."""
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165")
    _, found = stack.check(PROGRAMS, "threads")
    assert "in_an_older_pool" in gaps(found) and "killed" not in found["ending"]
