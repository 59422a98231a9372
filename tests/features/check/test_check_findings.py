"""A finding is confirmed on copies, followed to what it reaches, and given a true case."""

import contextlib
import io
import json
import math
import os
import re
import threading
import warnings
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch import nn
from torch.nn import functional as F

import spoiling
import torchrepro
from checking_support import first_look, reasons
from spoiling import spoilt
from torchrepro.model.advisories.recognising import Sighted
from torchrepro.model.known import triggers
from torchrepro.services import known_calls
from torchrepro.shared.calls import patterns
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.shared.messages.stacks import Stack
from torchrepro.worker.ops import descriptions

pytestmark = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
needs_the_faults = pytest.mark.skipif(
    Version(torch.__version__) >= Version("2.17"), reason="no run shows the faults in this release"
)
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def once(change):
    changes = [change]
    return lambda y: changes.pop()(y) if changes else y


def test_a_fault_that_does_not_show_on_copies_is_a_gap():
    with spoilt("tanh", once(spoiling.scaled(1.03))), first_look(every_call=True) as answer:
        for _ in range(2):
            torch.ones(4).tanh()
    assert (answer["status"], answer["findings"]) == (125, [])
    assert reasons(answer) == {"tanh": "unconfirmed"}


def test_another_writer_is_not_taken_for_the_kernel():
    shared, neighbour = torch.ones(4).share_memory_(), torch.ones(16)

    def writes_to(tensor):
        return once(lambda y: (tensor.data[-1].fill_(7), y)[1])

    with (
        spoilt("tanh", writes_to(shared)),
        spoilt("sin_", writes_to(neighbour)),
        first_look() as answer,
    ):
        shared.tanh()
        neighbour[:8].sin_()
    assert (shared[-1], neighbour[-1]) == (7, 7)
    assert answer["status"] == 0 and not reasons(answer)


def test_other_threads_keep_their_flags_and_their_random_numbers():
    seen, drawn, stop = set(), [], threading.Event()

    def other():
        while not stop.wait(0.0002):
            flags = torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()
            seen.add((*flags, torch.get_default_dtype()))
            drawn.append(torch.rand(()).item())

    layer, q = nn.Conv2d(4, 4, 3), torch.ones(1, 2, 64, 8, requires_grad=True)
    torch.manual_seed(0)
    with first_look() as answer:
        thread = threading.Thread(target=other)
        thread.start()
        for size in (8, 9, 10):
            layer(torch.ones(2, 4, size, size)).sum().backward()
            torch.arange(size) / 3
        F.scaled_dot_product_attention(q, q, q).sum().backward()
        stop.set()
        thread.join()
    torch.manual_seed(0)
    assert drawn == [torch.rand(()).item() for _ in drawn] != []
    assert seen == {(True, True, torch.float32)} and answer["status"] == 0


def first_row_wrong(y):
    y = y.clone()
    y[0] += 1
    return y


KEEP = torch.tensor([0.0, 1, 1])[:, None]
held = []


def overwritten(y):
    y[0] = 0
    held.append(y)
    return y


def routed(y, leak=0.0):
    """As a mixture of experts: rows are sorted by a score, worked on, and put back."""
    scores, order = y.sum(1).sort()
    rows = y[order] * scores[:, None]
    return (rows + leak * y[0])[order.argsort()]


def saved(y):
    torch.save(y, io.BytesIO())
    return y[1:]


@pytest.mark.parametrize(
    ("use", "reaches"),
    [
        (lambda y: y[1:], "nothing"),
        (lambda y: F.dropout(F.layer_norm(y @ torch.ones(4, 5), [5]).cumsum(1)) * KEEP, "nothing"),
        (overwritten, "nothing"),
        (lambda y: y, "the loss"),
        (lambda y: y.softmax(0)[1:], "the loss"),
        (lambda y: y[1:] + F.pad(y[0], (0, 1), value=3).argmax(), "the loss"),
        (lambda y: y[1:] + torch.multinomial(y.softmax(1), 1)[1:], "unknown"),
        (lambda y: routed(y)[1:], "nothing"),
        (lambda y: routed(y, leak=1e-5)[1:], "the loss"),
        (lambda y: (y.tolist(), y[1:])[1], "an output"),
        (lambda y: (y.sum().item(), y[1:])[1], "an output"),
        (lambda y: (y.sum(), y[1:])[1], "an output"),
        (lambda y: (held.append(y), y[1:])[1], "an output"),
        (saved, "an output"),
    ],
)
def test_wrong_elements_are_harmless_only_if_masked_or_overwritten(use, reaches):
    x = torch.randn(3, 4, requires_grad=True)
    with spoilt("sin", first_row_wrong), first_look() as answer:
        use(x.sin()).square().sum().backward()
    held.clear()
    (found,) = answer["findings"] + answer["harmless"]
    is_harmless = reaches == "nothing"
    assert (bool(answer["harmless"]), answer["status"]) == (is_harmless, 0 if is_harmless else 1)
    assert found["reaches"] == reaches


def test_wrong_elements_may_pass_a_second_faulty_call_and_a_models_cache():
    model = nn.Linear(4, 4)
    with spoilt("sin", first_row_wrong), first_look() as answer, torch.no_grad():
        x = torch.randn(3, 4)
        for _ in range(2):
            x = x.sin()
        model(x)[1:].sum().item()
        del x
    assert (answer["status"], [each["reaches"] for each in answer["harmless"]]) == (0, ["nothing"])


def test_wrong_elements_that_reach_only_a_gradient_or_are_never_masked_count():
    x, scale = torch.randn(3, 4), torch.ones(3, 1, requires_grad=True)
    with spoilt("sin", first_row_wrong), first_look() as answer:
        (x.sin() * (scale * KEEP).detach().requires_grad_()).sum().backward()
        x.sin().isfinite().all().item()
    assert len(answer["findings"]) == 2 and not answer["harmless"]


def attend_with_padding(device, dtype, first_row):
    """The program holds and prints the padding rows, as one that keeps its logits does."""
    q, k, v = (torch.randn(2, 2, 16, 16, device=device, dtype=dtype) for _ in range(3))
    allowed = torch.ones(2, 1, 16, 16, device=device, dtype=torch.bool).tril()
    allowed[0, :, :, :3] = False
    y = F.scaled_dot_product_attention(q.requires_grad_(), k, v, allowed)
    held.append(y)
    y[:, :, first_row:].float().square().mean().backward()
    return y[0, :, :3].abs().max().item()


def fills_zero_rows(y):
    return torch.where((y == 0).all(-1, keepdim=True), 0.5, y)


@pytest.mark.parametrize(("first_row", "status"), [(3, 0), (0, 1)])
def test_wholly_masked_rows_count_only_if_the_loss_reads_them(first_row, status):
    with spoilt(ATTENTION, fills_zero_rows), first_look() as answer:
        assert attend_with_padding("cpu", torch.float32, first_row) == 0.5
    held.clear()
    (found,) = answer["findings"] + answer["harmless"]
    assert (answer["status"], found["reaches"]) == (status, "the loss" if status else "padding")


@contextlib.contextmanager
def masks_made_finite(slope=1.0):
    """As torch prepares a mask for cuDNN: each kernel is right, and the function is not."""

    def attend(q, k, v, mask=None, *_, **__):
        if q.dtype == torch.float64 or not torch.backends.cuda.flash_sdp_enabled():
            added = torch.where(mask, 0, -math.inf).to(q)
            return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, added)[0]
        q, added = q * slope + q.detach() * (1 - slope), torch.where(mask, 0, -100.0).to(q)
        return getattr(torch.ops.aten, ATTENTION)(q, k, v, attn_mask=added)[0]

    name, key = "scaled_dot_product_attention", "CompositeImplicitAutograd"
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, attend, key)
        torch.library._impls.discard(f"aten/{name}/{key}")
        yield


@pytest.mark.parametrize(
    ("first_row", "slope", "reaches"), [(3, 1, "padding"), (0, 1, "the loss"), (3, 2, "unknown")]
)
def test_the_wrong_elements_of_a_whole_function_are_followed_too(first_row, slope, reaches):
    with masks_made_finite(slope), first_look() as answer:
        assert attend_with_padding("cpu", torch.float32, first_row) > 0.1
    held.clear()
    (found,) = answer["findings"] + answer["harmless"]
    assert (found["operator"], found["reaches"]) == ("scaled_dot_product_attention", reaches)
    assert answer["status"] == (reaches != "padding")


@pytest.mark.gpu
@pytest.mark.parametrize("first_row", [3, 0])
def test_the_padding_rows_of_a_real_kernel_count_only_if_the_loss_reads_them(first_row):
    with first_look() as answer:
        is_wrong = attend_with_padding("cuda", torch.bfloat16, first_row) != 0
    held.clear()
    assert answer["status"] == (is_wrong and not first_row), answer
    assert bool(answer["harmless"]) == (is_wrong and bool(first_row))


@pytest.mark.long
def test_a_fault_that_needs_a_masks_pattern_gets_a_case_that_makes_it_up(project):
    change = "lambda y: y + (y == 0).all(-1, keepdim=True)"
    project.write("sitecustomize.py", f"import spoiling\nspoiling.spoil({ATTENTION!r}, {change})")
    paths = [project.path, Path(spoiling.__file__).parent, os.environ["PYTHONPATH"]]
    # The warm server of the other tests has the sound kernel.
    variables = {"PYTHONPATH": ":".join(map(str, paths)), "TORCHREPRO_SESSION": "spoilt"}
    project.write(
        "train.py",
        "import torch\nq = torch.randn(2, 2, 16, 16)\nallowed = torch.rand(16, 16) < 0.9\n"
        "allowed[5] = False\n"
        "torch.nn.functional.scaled_dot_product_attention(q, q + 1, q * 2, allowed)",
    )
    result = project.cli("check", "--json", "--", "train.py", env=variables)
    (found,) = json.loads(result.out)["findings"]
    assert "attn_mask has a wholly masked row" in found["trigger"]
    assert found["case_fails"] and not found["needs_values"] and not found["advisory"]


@needs_the_faults
@pytest.mark.long
def test_a_case_and_the_json_hold_no_value_of_the_program(tmp_path):
    q = torch.tensor([86421.0, math.nan, 97531.0, 86421.0]).view(1, 1, 1, 4)
    with torchrepro.check(tmp_path) as report:
        F.scaled_dot_product_attention(q, torch.ones(1, 1, 2, 4), torch.full((1, 1, 2, 4), 7531.0))
        q.flatten()[2:, None].expand(2, 3).median(1)
    assert [each["case_fails"] for each in report.findings] == [True, True]
    assert "query holds nan" in report.findings[0]["trigger"]
    posted = [json.dumps(report.to_json()), *(each.read_text() for each in tmp_path.iterdir())]
    assert not re.search(r"8\.?642|9\.?753|7\.?531", "".join(posted).replace(str(tmp_path), ""))


@pytest.mark.parametrize(
    ("given", "most", "expected"),
    [
        ((0.02, 0.97), 1e38, (2**-6, 1)),
        ((-7351.0, -1.1), 1e38, (-8192, -1)),
        ((4242.0, 4242.0), 1e38, (4096, 4096)),
        ((-65504.0, 0.0), 65504, (-65504, 0)),
        ((1313, 9001), None, (1, 8192)),
        ((-5, 0), None, (-4, 0)),
    ],
)
def test_a_range_is_coarse_and_stays_in_its_domain(given, most, expected):
    assert patterns.coarse(*given, most=most) == expected


@needs_the_faults
@pytest.mark.long
def test_a_layout_that_only_repeats_values_is_no_trigger_and_a_copy_no_workaround(tmp_path):
    torch.manual_seed(0)
    table, upstream = (
        torch.ones(2, dtype=torch.half, requires_grad=True),
        torch.randn(2, 9999).half(),
    )
    with torchrepro.check(tmp_path) as report:
        table[torch.arange(2)[:, None].expand(2, 9999)].backward(upstream)
    (found,) = report.findings
    assert "expanded" not in found["trigger"] and "float16" in found["trigger"]
    assert found["workarounds"][0] == "float32 for this call" and found["case_fails"]


@needs_the_faults
@pytest.mark.long
@pytest.mark.parametrize("how", ["no folder", "pool", "_exit"])
def test_a_finding_survives(project, how):
    project.write(
        "train.py",
        """\
import multiprocessing, os, sys, torch
def work():
    torch.arange(2.0)[:, None].expand(2, 3).median(1)
if sys.argv[1] == "pool":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(work)
    sys.exit()
work()
if sys.argv[1] == "_exit":
    os._exit(0)
open("findings", "w").close()  # No case can be written into a file.
""",
    )
    result = project.cli("check", "--json", "--", "train.py", how)
    (found,) = json.loads(result.out)["findings"]
    assert (result.status, found["advisory"]) == (1, "median_expanded")
    assert "expanded" in found["trigger"] and bool(found["case_fails"]) == (how != "no folder")


@pytest.mark.parametrize(
    ("release", "kind", "name"),
    [
        ("2.14.1", FaultKind.LACKS_NAN, "sdpa_nan_query"),
        ("2.14.1", FaultKind.OFF, None),
        ("1.12.0", FaultKind.LACKS_NAN, None),
    ],
)
def test_an_advisory_is_named_only_if_its_symptom_and_its_dates_fit(release, kind, name):
    q = torch.full((1, 1, 2, 4), math.nan)
    call = descriptions.describe(F.scaled_dot_product_attention, (q, q + 0, q + 0), {})
    fault = Fault("output", kind, 0 if kind is FaultKind.OFF else None)
    sighted = Sighted(call, Judgement(Outcome.WRONG, faults=(fault,)), None, (), True, True)
    known = known_calls.match(sighted, Stack(release))
    assert (known and known.case) == name


@pytest.mark.parametrize(("axis", "name"), [(0, "compile_attention_softmax_dim"), (-1, None)])
def test_a_compiled_advisory_is_not_named_for_an_argument_that_spares_its_case(axis, name):
    source = f"def region(q):\n    return q.matmul(q.transpose(-2, -1)).softmax(dim={axis})\n"
    call = Call("region", "cpu", {}, {}, compiled=True, source=source)
    wrong = Judgement(Outcome.WRONG, faults=(Fault("output0", FaultKind.OFF, 0),))
    sighted = Sighted(call, wrong, None, triggers.names_in(source), is_a_programs=True)
    known = known_calls.match(sighted, Stack("2.9.1"))
    assert (known and known.case) == name
