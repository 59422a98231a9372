"""`check` is green only on evidence: gaps, random draws, unclean ends, and accepting them."""

import json
import math

import pytest
import torch
from torch.nn import functional as F

import spoiling
import torchrepro
from checking_support import first_look, reasons
from spoiling import spoilt
from torchrepro.features.check.accepting import Expectations
from torchrepro.model.errors import UserError
from torchrepro.worker.judge import draws
from torchrepro.worker.judge.calls.op_call import OpCall

aten = torch.ops.aten
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
needs_spoiling = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")


def draw_of_each_kind(device, dtype):
    """Each has its operator, its arguments, and a value that its first element cannot have."""
    how = {"device": device, "dtype": dtype}

    def blank():
        return torch.empty(40, 50, **how)

    chances = torch.tensor([[0.0, 0.5, 0.5, 0.0]] * 2, **how)
    return [
        (aten.rand.default, [[2000]], how, 1),
        (aten.uniform_.default, [blank(), -0.3, 0.1], {}, 0.11),
        (aten.randn.default, [[2000]], how, 11),
        (aten.normal_.default, [blank(), 5.0, 0.02], {}, 5.5),
        (aten.normal.Tensor_Tensor, [chances, chances], {}, 0.01),
        (aten.randint.low, [3, 9, [99]], {"device": device}, 9),
        (aten.random_.to, [blank(), 5], {}, 0.5),
        (aten.randperm.default, [99], {"device": device}, 99),
        (aten.bernoulli.default, [chances], {}, 1),
        (aten.bernoulli_.float, [blank(), 0.5], {}, 2),
        (aten.multinomial.default, [chances, 2], {}, 3),
        (aten.native_dropout.default, [torch.ones(99, **how), 0.3, True], {}, 1.47),
        (aten.exponential_.default, [blank()], {}, -0.01),
        (aten.poisson.default, [chances], {}, 0.5),
        (aten.cauchy_.default, [blank()], {}, math.nan),
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_draw_passes_within_its_support_and_fails_just_past_it(device, dtype):
    torch.manual_seed(0)
    for operator, args, kwargs, impossible in draw_of_each_kind(device, dtype):
        call = OpCall.bind(operator, args, kwargs)
        returned = call.run()
        assert not draws.judge(call, returned).reason.is_gap, operator
        (returned[0] if isinstance(returned, tuple) else returned).view(-1)[0] = impossible
        assert draws.judge(call, returned).outcome.failed, operator


@needs_spoiling
def test_a_draw_outside_its_support_is_a_finding():
    with spoilt("uniform_", spoiling.scaled(1.03)), first_look() as answer:
        torch.empty(1000).uniform_(-2, 2)
    assert (answer["status"], answer["findings"][0]["operator"]) == (1, "uniform_")


@pytest.mark.parametrize("device", DEVICES)
def test_draws_and_calls_with_nothing_to_judge_are_no_gaps(device):
    freed = torch.ones(1 << 20, device=device)
    freed.untyped_storage().resize_(0)
    q = torch.randn(1, 2, 8, 8, device=device, dtype=torch.float16)
    with first_look() as answer:
        F.dropout(torch.rand(3, device=device)).sum()
        torch.ones(2, device="meta").exp()
        torch.ones(0, device=device).cos()
        torch.zeros_like(freed)
        with torch.inference_mode():
            F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
    assert answer["status"] == 0, answer["coverage"]["unchecked"]
    assert {"drawn", "no_values", "empty", "dropout"} <= set(reasons(answer).values())
    assert not any(each["gap"] for each in answer["coverage"]["unchecked"])


@needs_spoiling
def test_a_kernel_with_dropout_inside_is_judged_without_it():
    q = torch.randn(1, 2, 8, 8)
    kernel = "_scaled_dot_product_flash_attention_for_cpu"
    with spoilt(kernel, spoiling.scaled(1.03)), first_look() as answer, torch.inference_mode():
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
    assert [each["operator"] for each in answer["findings"]] == ["scaled_dot_product_attention"]


@pytest.fixture
def custom():
    count = torch.zeros(1)
    with torch.library._scoped_library("mine", "DEF") as library:
        for name in ("twice", "thrice"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x * count.add_(1), "CPU")
        yield torch.ops.mine


@needs_spoiling
def test_one_gap_among_checked_calls_is_named_and_counts_until_it_is_accepted(custom, tmp_path):
    def check(*operators, **options):
        with torchrepro.check(tmp_path, **options) as report:
            for each in operators:
                each(torch.ones(3).exp())
        return report

    report = check(custom.twice)
    (row,) = report.coverage["unchecked"]
    assert (report.status, row["operator"], row["gap"]) == (125, "twice", True)
    assert f"twice at {row['line']}" in repr(report) and "test_check_gaps.py:" in row["line"]
    path = tmp_path / "known.toml"
    path.write_text('[[gap]]\noperator = "twice"\nwhy = "side_effect"\n')
    assert check(custom.twice, expectations=path).status == 0
    assert check(custom.twice, custom.thrice, expectations=path).status == 125


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot be read"),
        ('[[gap]]\noperator = "a"\nwhy = "custom"', r"\[\[gap\]\] entry 1: why: .*custom_operator"),
        ('[[finding]]\nfile = "a.py"', "'operator' is missing"),
        ('[[finding]]\noperator = "a"\ntorch = "new"', "is no range"),
        ("[gap]", "double brackets"),
    ],
)
def test_a_bad_file_of_expectations_is_refused_before_the_block(tmp_path, content, complaint):
    path = tmp_path / "known.toml"
    if content:
        path.write_text(content)
    with pytest.raises(UserError, match=f"known.toml: .*{complaint}"):
        torchrepro.check(tmp_path, expectations=path).__enter__()


@needs_spoiling
def test_an_accepted_finding_covers_no_worse_fault_and_no_other_line(tmp_path):
    def run(factor, path=tmp_path / "known.toml", other_line=False, **options):
        with spoilt("tanh", spoiling.scaled(factor)), first_look() as answer:
            torch.full((4,), 0.5).tanh()
            if other_line:
                torch.full((4,), 0.6).tanh()
        return Expectations(path, **options).weigh(answer.checked)

    (tmp_path / "known.toml").write_text("# ours\n")
    assert run(1.01).status == 1
    accepted = run(1.01, accepts=True)
    assert (accepted.status, len(accepted.accepted), accepted.findings) == (0, 1, ())
    written = (tmp_path / "known.toml").read_text()
    assert written.startswith("# ours\n") and written.count("[[finding]]") == 1
    assert run(1.02, accepts=True).status == 0 and (tmp_path / "known.toml").read_text() == written
    assert run(2).status == run(math.nan).status == run(1.01, other_line=True).status == 1
    (tmp_path / "known.toml").write_text(written.replace(", 0.5", ",\N{NO-BREAK SPACE}0.5"))
    assert ", 0.5" in written and run(1.01).status == 0


ENDS = """\
import multiprocessing, os, signal, sys, threading, torch
def work(way):
    torch.ones(2).exp()
    if way == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    torch.ones(2) @ torch.ones(3)
way = sys.argv[1]
torch.ones(3).exp()
if way == "pool":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(torch.ones, [1, 2])
elif way == "loader":
    data = torch.utils.data.DataLoader(torch.ones(8, 2), 2, num_workers=1, persistent_workers=True)
    list(data)
elif way != "abort":
    kind = threading.Thread if way == "thread" else multiprocessing.get_context("fork").Process
    worker = kind(target=work, args=(way,))
    worker.start()
    worker.join()
"""
AT_EXIT = "import atexit, os, sys\nif 'abort' in sys.argv: atexit.register(os.abort)\n"


@pytest.mark.parametrize(
    ("way", "status", "words"),
    [
        ("killed", 125, "child process that was killed"),
        pytest.param("raises", 125, "child process that raised at", marks=pytest.mark.long),
        pytest.param("thread", 125, "thread that raised at train.py:8", marks=pytest.mark.long),
        pytest.param("loader", 0, "ran to its end", marks=pytest.mark.long),
        ("abort", 125, "was killed by SIGABRT"),
        pytest.param("pool", 0, "ran to its end", marks=pytest.mark.long),
    ],
)
def test_a_clean_end_is_that_of_every_process_and_thread(project, way, status, words):
    project.write("train.py", AT_EXIT + ENDS)
    result = project.cli("check", "--json", "--", "train.py", way)
    assert result.status == status and words in json.loads(result.out)["ending"]


@pytest.mark.long
def test_accept_writes_the_file_that_later_checks_read(project):
    body = "import torch\nx = torch.ones(3).exp()\ntorch.sparse.softmax(x.to_sparse(), 0)\n"
    project.write("train.py", body)
    assert project.cli("check", "--", "train.py").status == 125
    assert project.cli("check", "--accept", "--", "train.py").status == 0
    project.write("train.py", f"# Lines move.\n{body}")
    result = project.cli("check", "--", "train.py")
    assert result.status == 0 and "accepted" in result.out
    assert "[[gap]]" in (project.path / "expectations.toml").read_text()


def test_a_loaders_workers_may_outlive_a_block():
    with first_look() as answer:
        data = torch.utils.data.DataLoader(
            torch.ones(8, 2), 2, num_workers=1, persistent_workers=True
        )
        list(data)
    assert (answer["status"], answer["processes"]) == (0, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "why"), [(2, "drawn"), (3, "filled_up")])
def test_draws_beyond_a_rows_possible_categories_are_listed(device, count, why):
    weights = torch.tensor([[1.0, 2, 3, 4], [0, 1, 0, 1]], device=device)
    with first_look() as answer:
        torch.multinomial(weights * 2, count)
    assert [each["why"] for each in answer["coverage"]["unchecked"]] == [why]
    assert answer["status"] == 0


@pytest.mark.parametrize(("others", "why"), [(0, ["overlap"]), (1, [])])
def test_a_list_that_holds_one_tensor_twice_is_judged_by_its_others(others, why):
    tensors, factor = [torch.ones(3)] * 2 + [torch.ones(4)] * others, torch.tensor(2.0)
    with first_look() as answer:
        torch._foreach_mul_(tensors, factor)
    assert [each["why"] for each in answer["coverage"]["unchecked"]] == why
