"""Faults that no single dense call shows: of state, of ties, of sparse tensors and of ranks."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import spoiling
from checking_support import first_look
from torchrepro.worker.observers.checker import sampling
from torchrepro.worker.ops import judging

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RANKS = Path(__file__).with_name("ranks_program.py")


def relations(answer):
    assert answer["status"] == bool(answer["findings"]), answer
    return [each["relation"] for each in answer["findings"]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["optimizer", "data", "no cache", "no change"])
def test_a_cached_cast_is_a_fault_once_its_weight_has_changed(device, how):
    layer, x = nn.Linear(4, 4, bias=False).to(device), torch.randn(3, 4, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), 0.0 if how in ("data", "no change") else 0.1)
    with first_look() as answer, torch.autocast(device, cache_enabled=how != "no cache"):
        snapshot = layer.weight.bfloat16()
        for _ in range(2):
            (layer(layer(x)).float().sum() + F.mse_loss(layer.weight, snapshot)).backward()
            optimizer.step()
            layer.weight.data[0, 0] += how == "data"
    assert relations(answer) == ["stale_cast"] * (how in ("optimizer", "data"))


class Counting(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.calls = rate, torch.zeros(())
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            self.mean.lerp_(x.mean(), self.rate)
        return x.exp()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("layer", "keeps_draws", "found"),
    [
        (nn.BatchNorm1d(8), True, ["written_twice"]),
        (Counting(0.5), True, ["written_twice"]),
        (Counting(1.0), True, []),
        (nn.BatchNorm1d(8).eval(), True, []),
        (nn.Dropout(), True, []),
        (nn.Dropout(), False, ["recomputed"]),
    ],
)
def test_a_recomputation_must_repeat_its_forward_pass_and_leave_no_trace(
    device, reentrant, layer, keeps_draws, found
):
    block = nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 8)).to(device)
    x = torch.randn(16, 8, device=device, requires_grad=True)
    with first_look() as answer:
        y = checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=keeps_draws)
        if not found:
            y = checkpoint(block[::2], y, use_reentrant=reentrant)
        y.sum().backward()
    assert relations(answer) == found


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, keeps_draws, x):
        ctx.given = block, keeps_draws, x.detach().requires_grad_()
        ctx.seed = torch.initial_seed()
        return block(x)

    @staticmethod
    def backward(ctx, upstream):
        block, keeps_draws, x = ctx.given
        torch.manual_seed(ctx.seed + (not keeps_draws))
        with torch.enable_grad():
            return None, None, *torch.autograd.grad(block(x), x, upstream)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keeps_draws", [False, True])
def test_a_hand_written_checkpoint_must_draw_the_same_masks_again(device, keeps_draws):
    block = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 8), nn.Dropout(0.1)).to(device)
    x = torch.randn(16, 8, device=device, requires_grad=True)
    torch.manual_seed(0)
    with first_look() as answer:
        Recompute.apply(block, keeps_draws, x).sum().backward()
    assert [each["relation"] for each in answer["findings"]] == ["recomputed"] * (not keeps_draws)


def test_a_program_may_put_back_the_buffers_that_a_recomputation_wrote():
    block, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()), torch.randn(16, 8)
    with first_look() as answer:
        for _ in range(2):
            y = checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)
            kept = {name: each.clone() for name, each in block.named_buffers()}
            y.sum().backward()
            block.load_state_dict(kept, strict=False)
    assert relations(answer) == []


def test_a_recomputation_is_held_against_its_own_forward_pass_however_late(monkeypatch):
    monkeypatch.setattr(sampling, "CPU", sampling.Budget(0.1, 1e6))  # A busy machine samples less.
    layer, x, signs = nn.Linear(8, 8), torch.randn(4, 8), iter([1, 1, -1, -1, 1, -1])
    with first_look() as answer:
        with torch.no_grad():
            for _ in range(5):
                layer(x)
        for _ in range(3):
            y = checkpoint(lambda x: (layer(x) * next(signs)).exp(), x, use_reentrant=False)
            y.sum().backward()
    assert [(each["relation"], each["step"]) for each in answer["findings"]] == [("recomputed", 8)]


def test_a_backward_pass_may_come_after_a_later_batchs_forward_pass():
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    with first_look() as answer:
        losses = [checkpoint(block, torch.randn(4, 8), use_reentrant=False).sum()]
        for _ in range(4):
            losses.append(checkpoint(block, torch.randn(4, 8), use_reentrant=False).sum())
            losses.pop(0).backward()
    assert relations(answer) == []


class SharedAmong(torch.autograd.Function):
    """The maximum of each row's first two, whose gradient goes to its equals among `count`."""

    @staticmethod
    def forward(ctx, x, count):
        y = x[:, :2].amax(1, keepdim=True)
        ctx.shares = ((x == y) & (torch.arange(x.shape[1]) < count)).to(x)
        return y

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.shares / ctx.shares.sum(1, keepdim=True), None


@pytest.mark.parametrize(
    ("function", "is_wrong"),
    [
        (lambda x: SharedAmong.apply(x, 2), False),
        (lambda x: SharedAmong.apply(x, 3), True),
        (torch.median, False),
        (lambda x: x.amin(0).relu(), False),
    ],
)
def test_at_a_tie_only_an_element_that_is_read_may_get_a_gradient(function, is_wrong, monkeypatch):
    monkeypatch.setattr(judging.functions, "path_of", lambda _: "torch.amax")
    found = judging.judge_whole(function, [torch.ones(5, 4, requires_grad=True)], {})
    assert (found.checked, found.fails_finite_differences) == (True, is_wrong)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("device", DEVICES)
def test_a_sparse_program_has_no_gap(device):
    table = nn.Embedding(20, 4, sparse=True).to(device)
    optimizer, x = torch.optim.SGD(table.parameters(), 0.1), torch.randn(6, 6, device=device)
    with first_look() as answer:
        graph = x.relu().to_sparse()
        y = torch.sparse.mm((graph * 2 + graph).coalesce(), table(torch.arange(6, device=device)))
        scores = torch.sparse.sampled_addmm(graph.to_sparse_csr(), x, x).to_sparse()
        torch.sparse.sum(torch.sparse.softmax(torch.sparse.mm(scores, x.sparse_mask(graph)), 1), 0)
        (y + graph.to_sparse_csr() @ y).sum().backward()
        optimizer.step()
    assert answer["status"] == 0, [e for e in answer["coverage"]["unchecked"] if e["gap"]]


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_a_wrong_sparse_kernel_is_named():
    name, sound = "aten::neg", torch.library.get_kernel("aten::neg", "SparseCPU")
    graph = torch.randn(6, 6).relu().to_sparse()
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        first_look() as answer,
    ):
        library.impl(name, lambda *a: sound.call_boxed(*a) * 1.001, "SparseCPU", with_keyset=True)
        graph.neg()
    assert [each["operator"] for each in answer["findings"]] == ["neg"]


@pytest.mark.parametrize(
    ("count", "found"), [(1000, []), pytest.param(6_000_000, ["_coalesce"], marks=pytest.mark.long)]
)
def test_duplicates_of_a_sparse_tensor_are_added_up_in_float64_too(count, found):
    values, places = torch.full((count,), 0.1), torch.zeros(1, count, dtype=torch.int64)
    x = torch.sparse_coo_tensor(places, values, (2,), check_invariants=False)
    if found and x.coalesce().values()[0] == pytest.approx(count / 10, rel=0.01):
        pytest.skip("this kernel's sum does not drift")
    with first_look() as answer:
        x.coalesce()
    assert [each["operator"] for each in answer["findings"]] == found


def test_collectives_are_computed_again_from_what_each_rank_gave(project):
    answer = json.loads(project.cli("check", "--json", "--", RANKS, "spoilt").out)
    assert answer["doubt"] is None
    lines = RANKS.read_text().splitlines()
    spoilt = [at for at, each in enumerate(lines) if each.startswith("    arrived(")]
    found = {int(each["line"].rpartition(":")[2]): each for each in answer["findings"]}
    assert found.pop(*marked("replicas"))["relation"] == "replicas"
    assert sorted(found) == spoilt
    assert all("on rank 1 " in each["detail"] for each in found.values())


def marked(word):
    lines = RANKS.read_text().splitlines()
    return [at for at, each in enumerate(lines, 1) if each.endswith(f"# {word}")]


@pytest.mark.long
def test_an_operator_on_shards_is_held_against_the_same_on_whole_tensors(project):
    answer = json.loads(project.cli("check", "--json", "--", RANKS, "shards").out)
    assert answer["doubt"] is None
    found = {
        (each["relation"], int(each["line"].rpartition(":")[2])) for each in answer["findings"]
    }
    assert found == {("sharded", at) for at in marked("sharded")}


@pytest.mark.long
def test_gradients_must_cross_collectives_and_agree_under_each_wrapper(project):
    answer = json.loads(project.cli("check", "--json", "--", RANKS, "training").out)
    assert answer["doubt"] is None
    found = {(e["relation"], int(e["line"].rpartition(":")[2])) for e in answer["findings"]}
    expected = {(word, at) for word in ("unexchanged", "spoilt_input") for at in marked(word)}
    assert found == expected | {("replicas", at) for at in marked("unsynchronised")}


@pytest.mark.gpu
def test_nccls_collectives_are_judged_on_one_rank(project):
    project.write(
        "train.py",
        "import torch\nstore = f'file://{__file__}.store'\n"
        "torch.distributed.init_process_group('nccl', store, rank=0, world_size=1)\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())\n"
        "loss = model(torch.randn(2, 4, device='cuda')).sum()\nloss.backward()\n"
        "torch.distributed.all_reduce(loss := loss.detach())\nprint(loss.item())\n"
        "torch.distributed.destroy_process_group()",
    )
    result = project.cli("check", "--", "train.py")
    assert result.status == 0, result.out


def recurrence(weight):
    from torch._higher_order_ops import scan

    return scan(lambda h, x: ((h @ weight + x).tanh(), h * 2), weight[0], weight, reverse=True)[1]


def checkpointed(weight):
    def forward(x):
        return checkpoint(lambda x: (x @ x).tanh(), x, use_reentrant=False)

    return torch.compile(forward, backend="aot_eager")(weight)


@pytest.mark.parametrize(
    "program",
    [
        lambda w: torch.cond(w.sum() < 99, lambda x: x.tanh(), lambda x: x.cos(), (w,)),
        pytest.param(recurrence, marks=pytest.mark.long),
        pytest.param(checkpointed, marks=pytest.mark.long),
    ],
)
def test_a_higher_order_operator_is_held_against_its_plain_form(program):
    torch._dynamo.reset()
    with first_look() as answer:
        program(torch.randn(3, 3, requires_grad=True)).sum().backward()
    assert answer["status"] == 0, answer
    torch._dynamo.reset()
    with spoiling.spoilt("tanh_backward", spoiling.scaled(1.03)), first_look() as answer:
        program(torch.randn(3, 3, requires_grad=True))
    assert [each["operator"] for each in answer["findings"]] == ["torch.compile"]


def test_each_result_gets_an_upstream_gradient_of_its_own():
    def swapped(x, y):
        return x.detach() + y - y.detach(), y.detach() + x - x.detach()

    given = torch.randn(2, 5).requires_grad_().unbind()
    found = judging.judge_whole(swapped, given, {}, reference=lambda x, y: (x + 0, y + 0))
    assert [each.output for each in found.faults] == ["grad_x", "grad_y"]


@pytest.mark.long
@pytest.mark.parametrize(("how", "found"), [("in place", ["unreduced"]), ("apart", [])])
def test_fsdp_must_have_reduced_each_gradient(project, how, found):
    assert relations(json.loads(project.cli("check", "--json", "--", RANKS, how).out)) == found
