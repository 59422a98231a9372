"""The five founding cases."""

from pathlib import Path

import pytest

from support import ROOT
from torchrepro.model.advisories import weighing
from torchrepro.model.cells import modes
from torchrepro.model.running import sharing
from torchrepro.services import advisory_files, catalog
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.shared.messages.outcomes import Outcome

FORUM = ROOT / "cases/forum"
MNIST = FORUM / "case_mnist_hessian_vector.py"
FASHION = Path("/usr/share/datasets/fashion-mnist")
SEEDS = [
    *(pytest.param("cpu", seed, marks=pytest.mark.long) for seed in range(10)),
    *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(5)),
]


def alarms(runner, path, device, seed, **arguments):
    (case,) = runner.cases(path)
    advisory = advisory_files.of_case(path, case.name)
    variants = [each for each in case.variants if device in each.devices]
    jobs = [
        Job(case, each, mode, arguments) for each in variants for mode in modes.select([device])
    ]
    with Runner(settings=Settings(timed=False, seed=seed)) as own:
        cells = [
            own.run_shared(each, lambda cell: cell.outcome.failed)
            if sharing.may_share(each.variant, each.mode, path.read_text(), ())
            else own.run(each)
            for each in jobs
        ]
    unjudged = [e for e in cells if not (e.outcome.ran and e.checked)]
    assert not unjudged, [(e.label, e.outcome, e.message, e.notes) for e in unjudged]
    weighed = [weighing.weigh(cell, runner.stack, advisory) for cell in cells]
    return [(cell.label, cell.message) for cell in weighed if cell.is_new_failure]


@pytest.mark.parametrize(("device", "seed"), SEEDS)
@pytest.mark.parametrize("path", catalog.case_files(FORUM), ids=lambda path: path.stem)
def test_no_false_alarm(runner, path, device, seed):
    assert alarms(runner, path, device, seed) == []


@pytest.mark.parametrize(
    ("name", "smaller"),
    [
        pytest.param("batchnorm_long_view", {}, marks=pytest.mark.long),
        ("gan_generator_conv", {"batch": 1}),
        ("maml_second_order", {}),
        ("mnist_hessian_vector", {}),
        ("resnet_autoencoder_deconv", {"batch": 1}),
    ],
)
def test_each_runs_on_a_cpu(runner, name, smaller):
    assert alarms(runner, FORUM / f"case_{name}.py", "cpu", 0, **smaller) == []


@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_mnist_reads_real_idx_files(run_case):
    real, seeded = run_case(MNIST, data=str(FASHION)), run_case(MNIST)
    assert (real.outcome, seeded.outcome) == (Outcome.PASS, Outcome.PASS)
    assert ("data folder" in real.notes[0], "seeded" in seeded.notes[0]) == (True, True)
    assert real.errors != seeded.errors


def test_mnist_never_falls_back_when_a_named_folder_has_no_digits(run_case, tmp_path):
    cell = run_case(MNIST, data=str(tmp_path))
    assert cell.outcome is Outcome.INCONCLUSIVE
    assert "train-images-idx3-ubyte" in cell.message
