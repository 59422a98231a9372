"""Found by torchrepro fuzz, on torch 2.14.1+cu130."""

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


def strided(values, strides, offset=0):
    """The same values, laid out with these strides, and with NaN round them."""
    span = offset + 1 + sum(max(size - 1, 0) * each for size, each in zip(values.shape, strides))
    filling = torch.nan if values.is_floating_point() else 0
    view = values.new_full((span + 256,), filling).as_strided(values.shape, strides, offset)
    return view.copy_(values.detach()).requires_grad_(values.requires_grad)


@case(workaround='contiguous copies of its inputs')
def batch_norm(make: Make) -> Step:
    """batch_norm gives NaN. Trigger: the gradient of input; weight is sliced; smallest with input
    2x2, running_mean 2, running_var 2, weight 2."""
    # It was seen in mode cpu-onednn.
    x = make.randn(2, 2, requires_grad=True)
    running_mean_start = make.randn(2)
    running_var_start = make.tensor(make.rand((2,)) * 1.5 + 0.5, torch.float32)
    weight = strided(make.randn(2), (3,))
    bias = make.randn(2)
    if make.is_reference:
        weight = weight.clone(memory_format=torch.contiguous_format)

    def step():
        running_mean = running_mean_start.clone()
        running_var = running_var_start.clone()
        y = F.batch_norm(x, running_mean, running_var, weight, bias, training=True)
        return {
            "y": y,
            "running_mean": running_mean,
            "running_var": running_var,
            **make.grads(y, {"x": x}),
        }

    return step
