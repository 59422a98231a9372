"""`torchrepro capture` and its context manager, on scripts that work, raise, crash and hang."""

import io
import math
import multiprocessing.pool
import pickle
import re
import runpy
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchrepro
from torchrepro.features.capture import casefile, explanation
from torchrepro.model.call_cases import strides
from torchrepro.model.cells.modes import MODES
from torchrepro.model.errors import UserError
from torchrepro.model.programs.recordings import CallEnding, FailedCall, Recording
from torchrepro.services.execution.runner import Job
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.logs.capture_log import GpuMemory
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.cases.make import Make

HEAD = "import os, sys, time, torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
# A label far outside the classes makes the CPU kernel read unmapped memory.
SEGFAULT = """\
x = F.conv1d(torch.randn(2, 3, 8), torch.randn(4, 3, 3)).permute(2, 0, 1).log_softmax(2)
F.ctc_loss(x, torch.tensor([[1, 2], [3, 10**12]]), [6, 6], [2, 2])
"""


def capture(project, body, *options, arguments=()):
    project.write("train.py", HEAD + body)
    return project.cli("capture", "--out", "case_it.py", *options, "--", "train.py", *arguments)


def python(project, *words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=project.path, capture_output=True, text=True)


def names(path, *, of_operators=False):
    """Of the public functions' cases, or of the other operators'."""
    found = re.findall(r'^def (\w+_\d+)\(.*?"""(.*?)"""', path.read_text(), re.M | re.S)
    return [name for name, title in found if ("one operator" in title) == of_operators]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "case_it.py"


def first_cell(runner, path):
    case = runner.cases(path)[0]
    return runner.run(Job(case, case.variants[0], MODES["cpu-onednn"]))


def test_a_script_that_raises_keeps_its_output_and_status_and_names_the_call(project, runner, out):
    project.write("helper.py", "WIDTH, DATA = 5, 0.123456\n")
    project.write(
        "train.py",
        """\
        import os, sys
        assert "torch" not in sys.modules
        import helper, torch
        from torch import nn
        print(__name__, sys.argv, __file__, sys.path[0])
        model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(helper.WIDTH, 4, 1))
        model(torch.tensor([[[[-1, helper.DATA, 1]] * 6] * 6] * 2).permute(0, 3, 1, 2))
        """,
    )
    words = ["train.py", "--out", "a b", "--", "-h"]
    alone, result = python(project, *words), project.cli("capture", "--out", out.name, "--", *words)
    assert (result.status, result.out) == (alone.returncode, alone.stdout)
    assert result.err.startswith(alone.stderr + "torchrepro: conv2d raised in its forward pass")
    for fact in ("train.py:7   model(", "Sequential.2", "not contiguous", "compiled regions"):
        assert fact in result.err
    assert names(out) == ["conv2d_1", "conv2d_2"]
    assert "0.123" not in out.read_text() and str(project.path) not in out.read_text()
    assert not list(project.path.glob("*.pt"))
    assert first_cell(runner, out).matches_report


def test_a_segfault_that_depends_on_values_replays_from_saved_tensors(project, runner, out):
    result = capture(project, SEGFAULT, "--save-tensors")
    assert result.status == -signal.SIGSEGV
    assert "the process died inside ctc_loss, in its forward pass" in result.err
    assert names(out) == ["ctc_loss_1", "conv1d_1"]
    saved = torch.load(out.with_suffix(".tensors.pt"), weights_only=True)
    assert saved["targets"][1, 1] == 10**12
    exported = project.cli("export", out.name, "--mode", "cpu-onednn", "--out", "sent/bug.py")
    assert "reproduced: killed by SIGSEGV" in exported.out and exported.status == 0
    assert (project.path / "sent" / "case_it.tensors.pt").exists()
    assert len((project.path / "sent" / "bug.py").read_text().splitlines()) <= 40


def test_a_module_stops_after_its_steps_and_its_workers_record_nothing(project, out):
    body = """\
if not os.fork():
    F.avg_pool1d(torch.ones(1, 1, 4), 2)
    os._exit(0)
os.wait()
teacher, student = nn.Conv1d(1, 1, 1).eval(), nn.Conv1d(1, 1, 3, padding=1)
optimizer = torch.optim.SGD(student.parameters(), 0.1)
for step in range(1000):
    try:
        with torch.no_grad():
            target = teacher(torch.ones(1, 1, 4))
        F.mse_loss(student(target), target).backward()
        optimizer.step()
    except Exception:
        pass
    print(step, sys.argv[1:])
"""
    project.write("trainer/__main__.py", HEAD + body)
    result = project.cli("capture", "--out", out, "--steps", 2, "--", "-m", "trainer", "x")
    assert (result.status, result.out) == (0, "0 ['x']\n1 ['x']\n")
    assert "stopped the script after 2 steps" in result.err
    assert names(out) == ["conv1d_1", "conv1d_2"]


@pytest.mark.long
def test_seconds_stop_a_script_that_makes_no_more_calls(project, out):
    body = "F.avg_pool1d(torch.ones(1, 1, 4), 2)\ntime.sleep(600)\n"
    result = capture(project, body, "--seconds", 0.5)
    assert result.status == 0 and "stopped the script after 0.5 s" in result.err
    assert names(out) == ["avg_pool1d_1"]


def test_a_script_without_torch_keeps_its_status_and_writes_nothing(project, out):
    project.write("train.py", "raise SystemExit(7)")
    result = project.cli("capture", "--out", out, "train.py")
    assert result.status == 7 and "never imported torch" in result.err
    assert not out.exists()


def test_a_script_that_records_nothing_is_no_success(project, out):
    result = capture(project, "print(torch.__name__)")
    assert (result.status, result.out) == (125, "torch\n")
    assert "no call was recorded" in result.err and not out.exists()


def test_every_operator_of_a_training_step_becomes_a_case_that_passes(out, runner, capsys):
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 9))
    optimizer = torch.optim.AdamW(model.parameters())
    with torchrepro.capture(out):
        tokens = torch.randint(9, (6,))
        F.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
    assert names(out) == ["layer_norm_1"]
    operators = {name.rpartition("_")[0] for name in names(out, of_operators=True)}
    assert {"embedding", "addmm", "gelu_backward", "nll_loss_backward", "addcdiv"} <= operators
    assert not [name for name in operators if "layer_norm" in name]
    assert "randint: random" in capsys.readouterr().err
    jobs = [Job(case, case.variants[0], MODES["cpu-onednn"]) for case in runner.cases(out)]
    assert {runner.run(job).outcome.value for job in jobs} == {"pass"}


def test_an_error_in_any_operator_is_named_and_replays(out, runner, capsys):
    with pytest.raises(RuntimeError, match="cannot be multiplied"), torchrepro.capture(out):
        torch.ones(2, 3) @ torch.ones(4, 5)
    assert "mm raised in its forward pass" in capsys.readouterr().err
    assert first_cell(runner, out).matches_report


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--out", "case_it.py"], "name what to run"),
        (["--out", "case_it.py", "--", "absent.py"], "absent.py: no such file"),
        (["--out", "case_it.py", "--", "python", "train.py"], "name the script itself"),
        (["--out", "train.py", "--", "train.py"], "is the script itself"),
        (["--out", "model.py", "--", "train.py"], "model.py: exists and is no earlier capture"),
        (["--out", "notes.txt", "--", "train.py"], "the output is a case file"),
        (["--out", "model.py/case_it.py", "--", "train.py"], "cannot be written"),
        (["--out", "case_it.py", "--steps", "0", "--", "train.py"], "not a whole number above 0"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(project, words, complaint):
    project.write("train.py", "print('ran')")
    mine = project.write("model.py", "mine = 1")
    result = project.cli("capture", *words)
    assert (result.status, result.out) == (2, "")
    assert complaint in result.err and "Traceback" not in result.err
    assert mine.read_text() == "mine = 1"


def test_the_record_outlives_a_notebook_that_crashes(project, out):
    block = "".join(f"    {line}\n" for line in SEGFAULT.splitlines())
    project.write(
        "cell.py", f"{HEAD}import torchrepro\nwith torchrepro.capture('case_it.py'):\n{block}"
    )
    ended = python(project, "cell.py")
    assert ended.returncode == -signal.SIGSEGV
    assert "the process died inside ctc_loss" in ended.stderr
    assert names(out) == ["ctc_loss_1", "conv1d_1"]


def test_a_failure_in_the_second_backward_is_named_and_replays(out, runner, capsys):
    query = torch.randn(2, 2, 8, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="derivative for"), torchrepro.capture(out):
        y = F.scaled_dot_product_attention(F.layer_norm(query, [16]), query, query)
        (first,) = torch.autograd.grad(y.square().sum(), query, create_graph=True)
        first.square().sum().backward()
    said = capsys.readouterr().err
    assert "attention raised in its second backward pass" in said
    assert "sdpa_double_backward" in said
    assert first_cell(runner, out).matches_report


def test_an_error_outside_the_operators_blames_none_of_them(out, capsys):
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: 1 / 0)

    x = torch.ones(1, 1, 4, requires_grad=True)
    with pytest.raises(ZeroDivisionError), torchrepro.capture(out):
        F.avg_pool1d(Broken.apply(F.max_pool1d(x, 2)), 2).sum().backward()
    said = capsys.readouterr().err
    assert "ended outside any recorded call: ZeroDivisionError" in said
    assert "the last call before it was avg_pool1d, at test_capture.py" in said
    assert "# failed" not in out.read_text()


def test_a_function_that_fails_in_a_quiet_step_is_named(out, capsys):
    class Growing(nn.Conv1d):
        def forward(self, x):
            return super().forward(x[..., : 1 if step == 5 else 8])

    model = Growing(1, 1, 3)
    with pytest.raises(RuntimeError, match="Kernel size"), torchrepro.capture(out):
        for step in range(6):  # noqa: B007
            model(torch.ones(1, 1, 8)).sum().backward()
    assert "conv1d raised in its forward pass" in capsys.readouterr().err


def test_functions_are_recorded_whole_inside_a_checkpoint_and_a_slow_attention_layer(out):
    x, attention = torch.randn(5, 2, 8, requires_grad=True), nn.MultiheadAttention(8, 2).eval()
    with torchrepro.capture(out):
        checkpoint(nn.Conv1d(2, 2, 1), x, use_reentrant=True).sum().backward()
        attention(x, x, x, need_weights=False)
    assert names(out) == ["conv1d_1", "conv1d_2", "attention_1"]
    assert '"""conv1d, forward and backward' in out.read_text()
    assert not [each for each in names(out, of_operators=True) if "conv" in each]


def test_named_sizes_can_be_set_though_tensors_were_shared_or_stood_for_numbers(out):
    packed = torch.randn(2, 3, 4, 12)
    with torchrepro.capture(out):
        F.scaled_dot_product_attention(*packed.chunk(3, -1))
        F.scaled_dot_product_attention(packed, packed, packed)
        F.max_pool2d(packed, torch.tensor(2))
    cases = runpy.run_path(str(out))
    shapes = [cases[name](Make(), batch=5)()["y"].shape for name in names(out)]
    assert shapes == [(5, 3, 4, 4), (5, 3, 4, 12), (5, 3, 2, 6)]


def test_a_caught_error_is_reported_and_its_tensors_are_freed(out, capsys):
    with torchrepro.capture(out):
        F.max_pool1d(torch.ones(1, 1, 4), 2)
        x = torch.ones(1, 2, 4)
        alive = weakref.ref(x)
        with pytest.raises(RuntimeError):
            F.conv1d(x, torch.ones(1, 3, 1))
        del x
        assert alive() is None
    assert "and the script caught the error" in capsys.readouterr().err
    assert names(out) == ["conv1d_1", "max_pool1d_1"]


def test_the_first_call_to_make_nan_comes_first_with_its_tensors(out, runner, capsys):
    with torchrepro.capture(out, save_tensors=True):
        for scale in (1.0, 1e30):
            F.avg_pool1d(torch.full((1, 1, 4), math.nan), 2)
            F.layer_norm(torch.tensor([[1.0, -1.0, 3.0, 2.0] * 16]) * scale, [64])
    assert "layer_norm made NaN" in capsys.readouterr().err
    assert first_cell(runner, out).signature == "y has NaN"


def test_calls_that_differ_only_in_data_or_position_are_one(out):
    data, norm = torch.randn(64, 4, 16), nn.BatchNorm1d(4, momentum=None)
    with torchrepro.capture(out):
        for start in range(0, 64, 8):
            norm(data[start : start + 8])
        norm(data.flatten()[1:513].view(8, 4, 16))
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            norm(data[:8])
    assert len(names(out)) == 3
    assert out.read_text().split("def batch_norm_3(")[1].split("def ")[0].count("cpu-native") == 1


@pytest.mark.parametrize("limit", [{"steps": 3}, {"seconds": 1e-9}])
def test_a_limit_leaves_the_block_and_restores_torch(out, limit):
    before = F.has_torch_function, nn.Module.__call__, torch.autograd.backward
    model, done = nn.Conv1d(1, 1, 1).eval(), 0
    with torchrepro.capture(out, **limit), torch.no_grad():
        for _ in range(100):
            model(torch.ones(1, 1, 4))
            done += 1
    assert done == limit.get("steps", 0)
    after = F.has_torch_function, nn.Module.__call__, torch.autograd.backward
    assert list(map(id, after)) == list(map(id, before))


@pytest.mark.filterwarnings("ignore")
def test_scripting_tracing_pickling_and_subclasses_work_as_before(out, capsys):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func is F.conv2d)
            return super().__torch_function__(func, types, args, kwargs)

    seen, x = [], torch.randn(2, 3, 4, 4)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.GroupNorm(1, 3), nn.AvgPool2d(2), nn.MaxPool2d(2))
    right, plain = model(x), pickle.dumps([F.conv2d, F.avg_pool2d])
    with torchrepro.capture(out):
        forms = [torch.fx.symbolic_trace(model)]
        if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
            forms += [torch.jit.script(model), torch.jit.trace(model, x)]
            for layer in (nn.LSTM(2, 2), nn.TransformerEncoderLayer(4, 2, 4)):
                torch.jit.save(torch.jit.script(layer), io.BytesIO())
        for form in forms:
            torch.testing.assert_close(form(x), right)
        torch.testing.assert_close(torch.vmap(model)(x[:, None])[:, 0], right)
        torch.testing.assert_close(model(x.as_subclass(Logged)).as_subclass(torch.Tensor), right)
        assert pickle.dumps([F.conv2d, F.avg_pool2d]) == plain
    assert any(seen)
    assert "not recorded  calls on tensors under torch.func" in capsys.readouterr().err


def test_a_thread_that_the_watch_could_not_follow_is_named(tmp_path, capsys):
    with multiprocessing.pool.ThreadPool(1) as pool, torchrepro.capture(tmp_path / "case_m.py"):
        pool.apply(torch.exp, [torch.ones(2).sin()])
    assert "not recorded  thread: a thread that ran unwatched" in capsys.readouterr().err


@pytest.mark.long
def test_a_compiled_model_still_compiles_whole(project):
    body = """\
model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.AvgPool2d(2))
x = torch.randn(2, 3, 4, 4)
attend = lambda x: F.scaled_dot_product_attention(x, x, model(x).repeat(1, 1, 2, 2))
y = torch.compile(attend, backend="aot_eager", fullgraph=True)(x)
y.sum().backward()
torch.testing.assert_close(y, attend(x))
layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
for mode in (layer.train, layer.eval):
    compiled = torch.compile(mode(), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x[0]), layer(x[0]))
"""
    for options in ([], ["--steps", 5]):
        assert capture(project, body, *options).status == 0


def test_the_context_manager_refuses_a_file_of_the_users_own(out):
    out.write_text("mine = 1")
    with pytest.raises(UserError, match="no earlier capture"), torchrepro.capture(out):
        pass
    assert out.read_text() == "mine = 1"


def test_a_users_line_stays_text_in_the_case_file(tmp_path, out):
    script = tmp_path / 'a"""b\\N.py'
    script.write_text(
        'import torch\ntorch.avg_pool1d(torch.ones(1, 1, 4), 2)  # """ \x1b[2J \x0c x\n'
    )
    with torchrepro.capture(out):
        runpy.run_path(str(script))
    assert "avg_pool1d_1" in runpy.run_path(str(out))
    assert "\x1b" not in out.read_text()


@given(st.data())
def test_any_view_gets_its_own_strides_and_offset_back(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=5))
    view = torch.zeros(shape).permute(data.draw(st.permutations(range(len(shape)))))
    cuts = [
        slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2)))
        for n in view.shape
    ]
    view = view[tuple(cuts)]
    view = view.expand([data.draw(st.sampled_from([1, 3])) if n == 1 else n for n in view.shape])
    layout = Layout(tuple(view.shape), view.stride(), view.storage_offset())
    assert layout.is_contiguous() == view.is_contiguous()
    assert layout.dense_strides() == torch.empty(view.shape).stride()
    scope = {"torch": torch, **{f"n{axis}": size for axis, size in enumerate(view.shape)}}
    sizes = [f"n{axis}" for axis in range(view.dim())]
    code = strides.laid_out(layout, sizes, lambda shape: f"torch.zeros({', '.join(shape)})")
    exec(f"{strides.HELPER}\nmade = {code}", scope)
    made = scope["made"]
    assert (made.shape, made.stride()) == (view.shape, view.stride()), code
    assert made.storage_offset() == view.storage_offset()


def test_the_explanation_names_limits_layouts_and_a_full_gpu():
    def facts(batch, offset=0, memory=None):
        x = Layout((batch, 1, 4, 4), (16, 16, 4, 1), offset, device="cuda")
        call = Call("torch.nn.functional.grid_sample", "cuda", {"input": x}, {})
        return " | ".join(explanation.facts(call, memory))

    assert facts(65_535, 4, GpuMemory(40 << 30, 80 << 30)) == ""
    assert "the batch is 65,536, past a known limit of 65,535" in facts(65_536)
    assert "starts 4 bytes into its storage" in facts(1, 1)
    assert "only 100 MiB of the GPU's 80 GiB was free" in facts(
        1, 0, GpuMemory(100 << 20, 80 << 30)
    )
    assert "32-bit limit" in facts(1 << 27)


def test_a_failure_on_a_nearly_full_gpu_gets_a_variant_with_that_little_memory(runner, out):
    tensors = {"input": Layout((2, 3, 8), (24, 8, 1), device="cuda")}
    arguments = {"input": {"tensor": "input"}, "kernel_size": 2}
    call = Call("torch.nn.functional.avg_pool1d", "cuda", tensors, arguments, positional=1)
    memory = GpuMemory(1 << 28, 80 << 30)
    failure = FailedCall(
        call, CallSite("model.py", 1), CallEnding.RAISED, "Error: no engine", None, memory
    )
    out.write_text(casefile.render(Recording("2", (failure,)), "model.py"))
    (case,) = runner.cases(out)
    assert [each.arguments["spare_gib"] for each in case.variants] == [0, 0.25]
    cell = runner.run(Job(case, case.variant("low_memory"), MODES["cpu-native"]))
    assert cell.outcome.value == "pass"


@pytest.mark.gpu
def test_the_record_survives_a_cuda_fault(project, out):
    body = """\
x = nn.Conv2d(10, 10, 1).cuda()(torch.randn(5, 10, 24, 24, device="cuda"))
y = F.max_pool2d(x, 1, dilation=2**31 - 1, ceil_mode=True)
print(F.avg_pool2d(y, 1).sum().item())
"""
    result = capture(project, body)
    if result.status == 0:
        pytest.skip("this stack does not fault on that pooling call")
    assert "max_pool2d raised in its forward pass" in result.err
    assert "GPU memory" in result.err
    assert names(out)[0] == "max_pool2d_1"
