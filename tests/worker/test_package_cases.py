"""Cases about other packages' kernels."""

import pytest

from support import step_case
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import probe

ROW_SUMS = """
    import triton
    import triton.language as tl

    @triton.jit
    def sum_rows(x, y, width, BLOCK: tl.constexpr):
        lanes, row = tl.arange(0, BLOCK), tl.program_id(0)
        tl.store(y + row, tl.sum(tl.load(x + row * width + lanes, lanes < width, other=1.0)))

    @case(needs="triton", variants={"reported": {}, "full": {"width": 8}})
    def row_sums(make, width=6):
        x = make.randn(4, width)
        def step():
            if make.is_reference:
                return {"y": x.sum(1)}
            y = x.new_empty(4)
            sum_rows[(4,)](x, y, width, 8)
            return {"y": y}
        return step
"""


@pytest.mark.parametrize(
    ("variant", "outcome"),
    [("reported", Outcome.WRONG), pytest.param("full", Outcome.PASS, marks=pytest.mark.long)],
)
def test_a_triton_kernel_is_interpreted_on_a_cpu(run_case, variant, outcome):
    pytest.importorskip("triton")
    cell = run_case(ROW_SUMS, variant=variant)
    assert (cell.outcome, cell.checked) == (outcome, True), cell.message


@pytest.mark.parametrize(("module", "missing"), [("absent.ops", "absent"), ("json.ops",) * 2])
def test_a_missing_package_or_module_of_it_is_a_skip(run_case, module, missing):
    cell = run_case(step_case("pass", options=f"needs=({module!r}, 'triton')"))
    assert (cell.outcome, cell.message) == (
        Outcome.SKIP,
        f"needs {missing}, which is not installed",
    )


def test_a_stack_records_the_release_of_a_kernel_package(project, monkeypatch):
    project.write("fla_core-0.5.1.dist-info/METADATA", "Name: fla-core\nVersion: 0.5.1\n")
    monkeypatch.syspath_prepend(project.path)
    stack = probe.probe(smoke_test=False, try_gpus=False).stack
    assert stack.fla_core == "0.5.1" and "fla-core 0.5.1" in stack.lines()[0]
