"""`torchrepro check --against`. benchmarks/against.py has larger pairs, through real libraries."""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from support import ROOT
from torchrepro.features.check import against, against_answers, following, gate_answers
from torchrepro.model.errors import UserError
from torchrepro.model.programs import commands, watched_runs
from torchrepro.model.programs.checks import Checked
from torchrepro.model.programs.gates import Gate
from torchrepro.services.programs import watching
from torchrepro.worker.process import block


class Kernel(torch.autograd.Function):
    """It works outside torch's operators, as a Triton kernel does."""

    @staticmethod
    def forward(context, x, how):
        context.divisor, y = 1 + ("backward" in how), torch.empty_like(x)
        source, target = (
            (ctypes.c_float * x.numel()).from_address(each.data_ptr()) for each in (x, y)
        )
        target[:] = [each * (1.5 if "forward" in how else 1) for each in source]
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient / context.divisor, None


class Layer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.norm, self.mix = how, nn.LayerNorm(32), nn.Linear(32, 32)
        self.drop = nn.Dropout(0.4 if "rate" in how else 0.2 * ("dropout" in how))

    def forward(self, x, mask):
        y = self.norm(x) * (2 if "moved" in self.how else 1)
        y = F.linear(y / 2, *self.mix.parameters()) if "moved" in self.how else self.mix(y)
        y = Kernel.apply(y, self.how) if self.how & {"kernel", "backward"} else y
        y = self.drop(y.tanh() + x) * (1.01 if "scale" in self.how else 1)
        return y * mask[..., None] if "zeroed" in self.how else y


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.embed, self.calls = how, nn.Embedding(50, 32), 0
        common = how & {"dropout"}
        self.layers = nn.ModuleList([Layer(common), Layer(how)])
        self.add_module("out" if "renamed" in how else "head", nn.Linear(32, 50))
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens, mask):
        x, self.calls = self.embed(tokens), self.calls + 1
        x = x.relu() if "relu" in self.how else x
        for name, scale, calls in (
            ("once", 1.02, [1]),
            ("far", 1.04, [1]),
            ("always", 1.02, [1, 2]),
        ):
            if name in self.how and self.calls in calls:
                x.register_hook(lambda gradient, scale=scale: gradient * scale)
        x = x.clone()
        for each in self.layers:
            again = {"use_reentrant": False, "preserve_rng_state": "redrawn" not in self.how}
            x = checkpoint(each, x, mask, **again) if "checkpoint" in self.how else each(x, mask)
        return [*self.children()][-2](x)


def train(how):
    seed = int.from_bytes(os.urandom(4), "big") if "unrepeatable" in how else "weights" in how
    torch.manual_seed(int(seed))
    model = nn.Linear(3, 3) if "unrelated" in how else Model(how)
    extra = [nn.Parameter(torch.ones(()))] * ("extra" in how)
    parameters = [*model.parameters(), *extra][("forgotten" in how) :]
    optimizer = torch.optim.Adam(parameters, 2e-2 if "rate_of_learning" in how else 1e-2)
    scaler = torch.amp.GradScaler("cpu", 2.0**40, enabled="overflow" in how)
    data = torch.Generator().manual_seed(int("data" in how))

    def backward(step):
        tokens = torch.randint(1, 50, (8, 12), generator=data)
        lengths = torch.randint(2, 13, (8, 1), generator=data)
        parts = 4 if "parts" in how else 1
        for x, sizes in zip(tokens.chunk(parts), lengths.chunk(parts), strict=True):
            mask = torch.arange(sizes.max()) < sizes
            x = x[:, : sizes.max()] * mask
            dtype = torch.float16 if "overflow" in how else torch.bfloat16
            with torch.autocast("cpu", dtype, enabled=bool(how & {"autocast", "overflow"})):
                y = model(torch.ones(3)) if "unrelated" in how else model(x, mask)
            if "inference" in how or "unrelated" in how:
                continue
            counted = torch.ones_like(mask) if "padding_counts" in how else mask
            loss = F.cross_entropy(y[counted].float(), x[counted], reduction="sum")
            loss = loss / (mask.sum() * parts if "means" in how else lengths.sum())
            loss = loss * (2 if "doubled" in how or ("late" in how and step == 5) else 1)
            scaler.scale(
                loss * (extra[0] if extra else 1) * (torch.nan if "nan" in how else 1)
            ).backward()
        if "inference" not in how and "overflow" not in how:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    for step in range(7 if "long" in how else 2):
        if "closure" in how:
            optimizer.step(lambda step=step: backward(step))
        else:
            backward(step)
            if "raises" in how and step:
                raise ValueError("no good")
            if "inference" not in how:
                scaler.step(optimizer)
                scaler.update()
        if "uncleared" not in how:
            optimizer.zero_grad()


@dataclass(frozen=True)
class Here:
    """A program that runs in this process, under the same watch."""

    how: str
    command = commands.parse(["train.py"])

    def uncompiled(self):
        return self

    def watch(self, settings, folder, *shared, kinds, **streams):
        try:
            with block.watched(str(folder), settings, watching.prepare(folder, settings, {})):
                train(set(self.how.split()))
        except ValueError:
            pass
        processes = watching.read(folder, kinds)
        return processes, watched_runs.ending(processes, 0)


def hold(trusted, own):
    with torch.random.fork_rng():
        held = against.hold(Here(trusted), Here(f"{trusted} {own}"), None, print)
    checked = against_answers.as_check(held, "train.py")
    print(against_answers.of_held(held, checked, "train.py"))
    return against_answers.for_json(held, checked, "train.py")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("trusted", "own"),
    [
        ("", "parts autocast closure"),
        long("dropout", "checkpoint"),
        long("dropout", "parts"),
        long("", "moved zeroed renamed"),
        long("inference", "parts zeroed"),
        long("relu", "once"),
    ],
)
def test_another_way_to_run_the_same_model_is_safe(trusted, own):
    found = hold(trusted, own)
    assert (found["status"], found["findings"], found["coverage"]["unchecked"]) == (0, [], [])


@pytest.mark.parametrize(
    ("trusted", "own", "name", "words"),
    [
        ("", "parts means", None, "as in a mean of means"),
        long("", "doubled", None, "every gradient is twice the trusted gradient"),
        ("", "autocast parts scale", "layers.1", "1.01 times the trusted result"),
        long("", "parts backward", "layers.1", "passes another gradient back"),
        long("padding_counts", "zeroed", "layers.1", "only in padded rows"),
        long("inference", "scale", "layers.1", "gives another result"),
        long("dropout", "rate parts", "layers.1.drop", "another rate of dropout"),
        long("dropout", "checkpoint redrawn", "layers.1.drop", "passes another gradient back"),
        long("", "once", "embed.weight", "1.02 times"),
        long("relu", "far", "", "1.04 times"),
        long("relu", "always", "", "1.02 times"),
        ("", "forgotten", "embed.weight", "is never updated"),
        long("", "uncleared", "head.bias", "were not cleared"),
        long("", "rate_of_learning", "embed.weight", "twice the trusted update"),
        long("", "weights", "embed.weight", "starts from other weights"),
        long("", "data", "", "sees other data"),
        long("", "nan", None, "NaN only in this run"),
        long("long", "late", None, "'step': 6"),
    ],
)
def test_the_first_cause_is_named_with_its_pattern(trusted, own, name, words):
    found = hold(trusted, own)
    (first,) = found["findings"]
    assert (found["status"], first["outcome"]) == (1, "changed")
    assert (first["parameter"] or first["module"], words in str(first)) == (name, True)


@pytest.mark.parametrize(
    ("trusted", "own", "words"),
    [
        ("", "extra", "'why': 'unmatched'"),
        long("", "long", "'why': 'unmatched'"),
        long("unrepeatable", "", "'why': 'unrepeatable'"),
        long("nan", "", "'why': 'nan_in_both'"),
        long("overflow", "", "'why': 'overflowed'"),
        ("", "unrelated", "have no model in common"),
        ("raises", "", "the trusted run raised at"),
    ],
)
def test_what_cannot_be_compared_is_never_safe(trusted, own, words):
    found = hold(trusted, own)
    assert (found["status"], words in str(found)) == (125, True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("own", "is_a_library", "owed"),
    [
        ("backward", False, ("Kernel", "Model.layers.1")),
        ("forward", False, ("Kernel", "Model.layers.1")),
        ("backward", True, ("Kernel", "Model.layers.1")),
        ("forward", True, ("Layer", "layers.1")),
    ],
)
def test_the_gate_blames_a_change_outside_torchs_calls_on_its_own_code(
    monkeypatch, own, is_a_library, owed
):
    for each in (Model.forward, Layer.forward, Kernel.forward) * is_a_library:
        monkeypatch.setattr(
            each, "__code__", each.__code__.replace(co_filename="site-packages/a.py")
        )
    with torch.random.fork_rng():
        followed = following.follow(Here("kernel"), Here(f"kernel {own}"), 1)
    gate = Gate(Checked("train.py"), Checked("train.py")).after_following(followed)
    found = gate_answers.for_json(gate)
    assert found["status"] == 1
    assert [(each["operator"], each["module"]) for each in found["findings"]] == [owed]


def test_a_run_that_raises_where_the_trusted_one_does_not_is_not_safe():
    found = hold("", "raises")
    assert (found["status"], [each["outcome"] for each in found["findings"]]) == (1, ["error"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" ", "name the trusted run"),
        ("A=1", "name the trusted run"),
        ("train.py 'a", "no closing quotation"),
        ("train.py > log", "> needs a shell"),
        ("cd old&&train.py", "&& needs a shell"),
    ],
)
def test_a_string_that_is_no_command_is_refused(text, words):
    with pytest.raises(UserError, match=words):
        commands.of_string(text)


def test_a_string_is_split_as_a_shell_would():
    found = commands.of_string("A='b c' t.py --name=a#b '|' B=2")
    assert found == ({"A": "b c"}, ["t.py", "--name=a#b", "|", "B=2"])


def test_the_command_names_the_module_and_leaves_the_folder_as_it_was(project):
    source = """
        import os, torch
        torch.manual_seed(0)
        act = torch.nn.GELU(os.environ.get("GELU", "none"))
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), act, torch.nn.Linear(8, 8))
        model(torch.randn(16, 8) * 3).square().mean().backward()
        torch.save(model.state_dict(), "best.pt")
    """
    project.write("train.py", source)
    project.write("best.pt", "precious")
    result = project.cli("check", "--against", "GELU=tanh train.py", "--", "train.py")
    assert (result.status, "not safe: 1 gives another result" in result.out) == (1, True)
    assert {each.name for each in project.path.iterdir()} == {"train.py", "best.pt"}
    assert (project.path / "best.pt").read_text() == "precious"
    result = project.cli("check", "--against", "gone.py", "--", "train.py")
    assert (result.status, "--against: gone.py: no such file" in result.err) == (2, True)


@pytest.mark.long
def test_a_program_with_no_model_is_followed_call_by_call(project):
    source = "import sys, torch\ntorch.nn.functional.gelu(torch.randn(99), approximate=sys.argv[1])"
    project.write("f.py", source)
    result = project.cli("check", "--json", "--against", "f.py none", "--", "f.py", "tanh")
    assert [each["line"] for each in json.loads(result.out)["findings"]] == ["f.py:2"]


@pytest.mark.long
def test_the_runs_that_follow_calls_get_the_whole_input_too(project):
    source = """
    import sys, torch
    x = torch.randn(99).exp().log().cos()
    for _ in sys.stdin:
        torch.nn.functional.gelu(x, approximate=sys.argv[1])
    """
    project.write("f.py", source)
    words = ["check", "--json", "--against", "f.py none", "--", "f.py", "tanh"]
    with project.write("lines", "one\n").open() as lines:
        result = project.finish(project.start("torchrepro", *words, stdin=lines))
    assert [each["line"] for each in json.loads(result.out)["findings"]] == ["f.py:5"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["DDP$", "FSDP2", "tensor par", "missing red", "activation, comp"])
def test_ranks_shards_and_graphs(name):
    words = [sys.executable, ROOT / "benchmarks" / "against.py", f"^{name}"]
    assert subprocess.run(words, stdout=subprocess.PIPE, text=True).stdout.startswith("ok")
