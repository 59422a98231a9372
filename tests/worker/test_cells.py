"""Real cells in real children: what each kind of case comes out as."""

import pytest

import support
from support import step_case
from torchrepro.model.running.controls import against_control
from torchrepro.shared.messages.case_info import ControlInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Timing

PRECISE_MODES = ["cpu-onednn", pytest.param("cuda-cudnn-default", marks=pytest.mark.gpu)]
NETWORK = """
@case()
def network(make):
    layers = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    model = make.module(nn.Sequential(*layers))
    x = make.randn(4, 8, 128, 128, requires_grad=True)

    def step():
        y = model(x)
        out = {"y": y.detach().clone(), **make.grads(y, {"x": x, "weight": model[0].weight})}
        if not make.is_reference:
            y = out["y"]
            %s
        return out

    return step
"""


@pytest.mark.parametrize("mode", PRECISE_MODES)
@pytest.mark.parametrize(
    ("plant", "signature"),
    [
        ("pass", None),
        ("y *= 1.01", "y off by 1e-2"),
        ("y[:, 5] = 0", "y off by 1e-1"),
        ("y[1, 2, 3, 4] += y.square().mean().sqrt()", "y off by"),
        ("y[1, 2, 3, 4] = float('nan')", "y has NaN"),
        ("out['grad_weight'] *= 1.01", "grad_weight off by 1e-2"),
    ],
)
def test_planted_faults_are_wrong(run_case, mode, plant, signature):
    cell = run_case(NETWORK % plant, mode)
    assert cell.outcome is (Outcome.WRONG if signature else Outcome.PASS), cell.message
    assert (cell.signature or "").startswith(signature or "")
    assert cell.checked


TIED = """
@case()
def tied(make):
    x = make.randn(8, 4, 16, 16, requires_grad=True)
    nudge = make.randn(8, 4, 16, 16) * (0 if make.is_reference else %g)

    def step():
        h = x + ((x * 4).round() / 4 - x).detach() + nudge  # Full of exact ties.
        return make.grads(%s, {"x": x})

    return step
"""


@pytest.mark.parametrize(
    "layer",
    [
        "F.relu(h)",
        "nn.ReLU(inplace=True)(h)",
        "h.relu_()",
        "F.max_pool2d(h, 2)",
        "nn.MaxPool2d(3, 2, 1)(h)",
        "nn.ReLU6()(h * 4)",
        "F.hardswish(h * 4)",
    ],
)
def test_ties_are_replayed_but_plainly_wrong_choices_are_not(run_case, layer):
    near = run_case(TIED % (1e-6, layer))
    assert (near.outcome, near.checked) == (Outcome.PASS, True), near.message
    assert "replayed" in near.notes[0]
    assert run_case(TIED % (0.1, layer)).outcome is Outcome.WRONG


def test_a_fault_of_the_first_call_alone_is_not_taken_for_ties(run_case):
    plant = "out['grad_x'] *= 1 if hasattr(torch, 'again') else 1.5; torch.again = True"
    assert run_case(NETWORK % plant).outcome is Outcome.WRONG


DEEP = """
@case(precision="tf32")
def deep(make):
    layers = [[nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()] for _ in range(%d)]
    model, x = make.module(nn.Sequential(*sum(layers, []))), make.randn(4, 16, 16, 16)
    for conv, _, _ in [] if make.is_reference else layers:  # TF32 keeps float16's ten bits.
        conv.weight.data = conv.weight.data.half().float()
        conv.register_forward_pre_hook(lambda _, given: given[0].half().float())

    def step():
        y = model(x)
        grads = make.grads(y, {"weight": model[0].weight})
        if not make.is_reference:
            %s
        return {"y": y, **grads}

    return step
"""


@pytest.mark.parametrize(
    ("depth", "plant", "outcome"),
    [
        (20, "pass", "pass"),
        (20, "y = y * 1.01", "wrong"),
        (20, "grads['grad_weight'] *= 1.01", "wrong"),
        (20, "y = y.clone(); y[:, 3] = 0", "wrong"),
        (20, "y = y.clone(); y[0, 0, 0, 0] += y.square().mean().sqrt()", "wrong"),
        (1, "y = y + 0.007 * y.flip(0)", "wrong"),
    ],
)
def test_depth_excuses_rounding_and_nothing_else(run_case, depth, plant, outcome):
    cell = run_case(DEEP % (depth, plant))
    assert cell.outcome.value == outcome, cell.message
    assert outcome == "wrong" or max(each.overall for each in cell.errors) > 5e-3


def test_a_large_batch_is_convolved_in_parts_in_the_reference(run_case):
    source = """
    @case()
    def large(make):
        conv, x = make.module(nn.Conv2d(16, 1, 7, padding=3)), make.randn(5, 16, 128, 128)
        return lambda: {"y": (y := conv(x)), **make.grads(y, conv)}
    """
    cell = run_case(source)
    assert (cell.outcome, cell.checked) == (Outcome.PASS, True)


def test_among_many_faults_the_worst_are_named_first(run_case):
    factors = "[*[1.01] * 12, -1, float('nan')]"
    outputs = f"{{f'y{{n}}': y * (1 if make.is_reference else f) for n, f in enumerate({factors})}}"
    source = f"@case()\ndef many(make):\n    y = make.randn(64)\n    return lambda: {outputs}"
    assert run_case(source).signature.startswith("y13 has NaN; y12 off by 1e0; y0 off by 1e-2")


LONE_SUM = """
@case()
def lone(make):
    terms = make.randn(10_000)
    size = terms.norm()
    terms = terms - terms.mean() + size / 50 / len(terms)  # The terms all but cancel.

    def step():
        total = terms.sum()
        return {"total": total if make.is_reference else %s}

    return step
"""


@pytest.mark.parametrize(
    ("total", "outcome"),
    [("total + 5e-6 * size", "pass"), ("total * 1.01", "wrong"), ("total + 1e-4 * size", "wrong")],
)
def test_a_sum_that_is_small_by_chance_is_judged_by_the_size_of_its_terms(run_case, total, outcome):
    cell = run_case(LONE_SUM % total)
    assert cell.outcome.value == outcome, cell.message
    assert cell.errors[0].overall > 2e-4


RANDOM = """
@case()
def noisy(make):
    x = make.randn(64, 64)

    def step():
        %s
        return {"noisy": x + torch.randn_like(x), "steady": x * (1 if make.is_reference else %s)}

    return step
"""


@pytest.mark.parametrize("first", ["pass", "torch.manual_seed(3)"])
def test_randomness_is_unchecked_and_hides_nothing_else(run_case, first):
    cell = run_case(RANDOM % (first, 1))
    assert (cell.outcome, cell.checked) == (Outcome.PASS, False)
    assert run_case(RANDOM % (first, 1.01)).signature == "steady off by 1e-2"


@pytest.mark.parametrize(
    ("body", "outcome", "words"),
    [
        ("raise RuntimeError('boom at 0x7f00')", "error", "RuntimeError: boom"),
        ("assert y.sum() > 1e9, 'too small'", "wrong", "too small"),
        ("torch.testing.assert_close(y, x)", "wrong", "not close"),
        ("nn.MultiheadAttention(7, 2)", "error", "divisible"),
        ("sys.exit(0)", "error", "SystemExit"),
        ("make.skip('not today')", "skip", "not today"),
        ("torch.empty(1 << 46)", "oom", "allocate"),
        ("import no_such_module", "inconclusive", "no_such_module"),
        ("return {}", "inconclusive", "must return named tensors"),
        ("return None", "inconclusive", "must return named tensors"),
        ("return y", "inconclusive", "must return named tensors"),
        ("return {'y': 1.0}", "inconclusive", "'y' is float, not a tensor"),
        ("return {'z': y}", "inconclusive", "its reference ['y']"),
    ],
)
def test_what_a_step_does_decides_its_outcome(run_case, body, outcome, words):
    cell = run_case(step_case(body))
    assert cell.outcome.value == outcome
    assert words in cell.message


def test_an_error_names_the_cases_own_line(run_case):
    cell = run_case(step_case("y = F.conv2d(x, x)"))
    assert cell.location == "case_mine.py:13   y = F.conv2d(x, x)"


@pytest.mark.parametrize("in_reference", ["raise ValueError('no')", "os.abort()"])
def test_a_failed_reference_is_inconclusive_unless_the_step_failed(run_case, in_reference):
    set_up = f"if make.is_reference: {in_reference}"
    assert run_case(step_case("pass", set_up=set_up)).outcome is Outcome.INCONCLUSIVE
    assert run_case(step_case("1 / 0", set_up=set_up)).outcome is Outcome.ERROR


def test_a_failed_set_up_is_inconclusive(run_case):
    cell = run_case(step_case("pass", set_up="assert False, 'bad set-up'"))
    assert (cell.outcome, cell.signature) == (Outcome.INCONCLUSIVE, None)


def test_with_no_reference_a_pass_is_unchecked_unless_it_asserts(run_case):
    assert not run_case(step_case("pass", options="reference=None")).checked
    assert run_case(step_case("assert len(y) == 8", options="reference=None")).checked


def test_a_reference_function_sees_what_float64_shares(run_case):
    formulas = "def formulas(make):\n    x = make.randn(8)\n    return lambda: {'y': x * 3}\n"
    cell = run_case(formulas + step_case("pass", options="reference=formulas"))
    assert cell.outcome is Outcome.WRONG


@pytest.mark.parametrize(
    "set_up", ["x = x * float('nan')", "x = torch.ones(8).to_sparse().to_dense()"]
)
def test_a_reference_that_could_show_nothing_leaves_the_cell_unchecked(run_case, set_up):
    cell = run_case(step_case("pass", set_up=set_up))
    assert (cell.outcome, cell.checked) == (Outcome.PASS, False)


def test_a_tolerance_is_for_its_own_output(run_case):
    for name, outcome in (("y", Outcome.PASS), ("z", Outcome.WRONG)):
        options = f"tolerance={{'{name}': Tolerance(0.1, 'a reason')}}"
        assert run_case(step_case("y = y * 1.01", options=options)).outcome is outcome


def test_the_reference_runs_once_for_all_modes_unless_it_reads_the_mode(project, run_case):
    log = project.path / "log"
    for number, (extra, count) in enumerate((("", 1), ("make.mode", 2))):
        log.write_text("")
        set_up = f"{extra}\nif make.is_reference: open({str(log)!r}, 'a').write('x')"
        path = project.case(step_case("pass", set_up=set_up), f"case_{number}.py")
        outcomes = [run_case(path, mode).outcome for mode in ("cpu-native", "cpu-onednn")]
        assert (outcomes, len(log.read_text())) == ([Outcome.PASS] * 2, count)


CONVOLUTION = """
@case(reaches={"cpu": "onednn"})
def convolution(make):
    layer, x = make.module(nn.Conv2d(8, 8, 5)), make.randn(4, 8, 32, 32)

    def step():
        with torch.autocast(make.device.type, torch.bfloat16, enabled=%s):
            return {"y": layer(x).to(make.dtype())}

    return step
"""


def test_the_backend_and_precision_are_those_really_used(run_case):
    native, onednn = (run_case(CONVOLUTION % False, m) for m in ("cpu-native", "cpu-onednn"))
    assert (native.backend, onednn.backend) == (("native",), ("onednn",))
    assert "did not reach onednn" in native.notes[0]
    assert (onednn.notes, onednn.precision) == ((), "float32")
    mixed = run_case(CONVOLUTION % True)
    assert (mixed.outcome, mixed.precision) == (Outcome.PASS, "bfloat16")
    assert mixed.errors[0].overall > 1e-4


def test_watching_the_step_leaves_the_transformer_fast_path_on(run_case):
    set_up = """
    layer = make.module(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    tokens = make.randn(3, 5, 8)
    """
    assert (
        "fastpath"
        in run_case(step_case("with torch.no_grad(): layer(tokens)", set_up=set_up)).backend
    )


def test_timings_keep_the_first_step_and_memory_apart(run_case):
    body = """
    time.sleep(0.002 if calls else 0.3)
    calls.append(torch.ones(16 << 20).sum())
    """
    timing = run_case(step_case(body, set_up="calls = []"), timed=True).timing
    assert timing.first_s >= 0.3 > min(timing.samples_s) >= 0.002
    assert len(timing.samples_s) >= 3
    assert timing.peak_bytes > 60 << 20


def test_a_failure_on_a_later_call_is_not_lost(run_case):
    cell = run_case(step_case("calls.pop()", set_up="calls = [1]"), timed=True)
    assert cell.outcome is Outcome.ERROR


def test_slow_is_judged_against_the_control_even_without_timings(run_case):
    source = """
    @case(variants={"slow": {"s": 0.1}, "quick": {"s": 0.001}}, control=Control("quick", ratio=%s))
    def sleepy(make, s):
        x = make.randn(2)
        return lambda: (time.sleep(s), {"x": x})[1]
    """
    assert run_case(source % 3).signature == "step time far above quick"
    assert run_case(source % 1e4).outcome is Outcome.PASS
    assert run_case(source % 3, variant="quick").outcome is Outcome.PASS


@pytest.mark.parametrize(
    ("seconds", "disturbed", "outcome", "checked"),
    [
        (9, "mine", "inconclusive", True),
        (9, "control", "slow", True),
        (1, "mine", "pass", True),
        (1, "control", "pass", False),
    ],
)
def test_waiting_for_a_core_decides_neither_slow_nor_pass(seconds, disturbed, outcome, checked):
    mine, control = (
        support.cell(variant=name, timing=Timing(time, disturbed=name == disturbed))
        for name, time in (("mine", seconds), ("control", 1))
    )
    judged = against_control(mine, control, ControlInfo("control", 3, "time"))
    assert (judged.outcome.value, judged.checked) == (outcome, checked)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("memory=100_000", "needs 100001 GiB"),
        ("min_torch='99.0'", "needs torch 99.0"),
        ("needs='no_such_module'", "needs no_such_module"),
        ("devices='cuda'", "only on cuda"),
    ],
)
def test_a_skip_says_what_it_needs(run_case, options, reason):
    cell = run_case(step_case("pass", options=options))
    assert cell.outcome is Outcome.SKIP
    assert reason in cell.message


def test_the_seed_and_the_thread_count_reach_the_step(run_case):
    source = step_case(
        "raise ValueError(x[0].item(), torch.get_num_threads())", options="threads=3"
    )
    first, again, other = (run_case(source, seed=seed).message for seed in (1, 1, 2))
    assert first == again != other
    assert first.endswith(", 3)")


def test_a_failure_is_read_against_its_report(run_case):
    options = "source='https://example.org/1', symptom='NOT_SUPPORTED'"
    assert run_case(step_case("raise OSError('NOT_SUPPORTED')", options=options)).matches_report
    assert not run_case(step_case("raise OSError('other')", options=options)).matches_report
