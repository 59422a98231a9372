"""https://github.com/pytorch/pytorch/issues/196707

With unitriangular=True, triangular_solve's forward derivative uses the tangent of the diagonal
that the solve ignores.
"""

import sys

import torch

torch.manual_seed(0)
mixing, direction = torch.randn(2, 4, 4, dtype=torch.float64)
noise = torch.randn(4, 2, dtype=torch.float64)


def flow(mixing):
    return torch.triangular_solve(noise, mixing, upper=True, unitriangular=True)[0]


sample, change = torch.func.jvp(flow, (mixing,), (direction,))

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(
            change,
            (flow(mixing + 1e-6 * direction) - flow(mixing - 1e-6 * direction)) / 2e-6,
            atol=1e-5,
        )
        else "FAULT"
    )
else:
    print(change.norm().item())
