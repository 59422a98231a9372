"""https://github.com/pytorch/pytorch/issues/92075

The mixed second derivative of an RBF kernel written with linalg.norm is wrong where the two points
coincide.
"""

import sys

import torch
from torch.func import grad, jacfwd


def rbf(a, b):
    distance = torch.linalg.norm(a - b)
    return torch.exp(-distance * distance)


torch.manual_seed(0)
point = torch.randn(5, dtype=torch.float64)
gradient_covariance = jacfwd(grad(rbf), argnums=1)(point, point)

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(gradient_covariance, 2 * torch.eye(5, dtype=torch.float64))
        else "FAULT"
    )
else:
    print(gradient_covariance.trace().item())
