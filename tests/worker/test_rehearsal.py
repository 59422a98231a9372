import pytest
import torch

from torchrepro.model.cells.modes import MODES
from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.process import rehearsal

X = torch.ones(1, 1, 4)


@pytest.mark.parametrize(
    ("work", "autotunes", "ends"),
    [
        (lambda: X @ X.mT, False, True),
        (lambda: torch.conv1d(X, X), True, False),
        (lambda: torch.nn.grad.conv1d_weight(X, (1, 1, 1), X), True, False),
        (lambda: X.view(3), True, False),
    ],
)
def test_a_rehearsal_stops_before_a_convolution_would_leave_its_plan(work, autotunes, ends):
    ended = []

    def function(make):
        return lambda: ended.append(work())

    subject = LoadedCase(function, {}, Options(), MODES["cpu-native"], 0, None)
    assert (rehearsal.autotunes(subject), bool(ended)) == (autotunes, ends)
