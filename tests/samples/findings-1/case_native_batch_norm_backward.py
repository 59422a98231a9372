"""Found by torchrepro check in strided.py, on torch 2.14.1+cu130."""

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
def native_batch_norm_backward(make: Make) -> Step:
    """native_batch_norm_backward gives NaN. Trigger: the gradient of input; weight is sliced;
    smallest with input 2x2, weight 2."""
    # It was seen in mode cpu-onednn.
    x = make.randn(2, 2, requires_grad=True)
    weight = strided(make.randn(2), (2,))
    if make.is_reference:
        weight = weight.clone(memory_format=torch.contiguous_format)

    def step():
        y = F.batch_norm(x, None, None, weight=weight, training=True, momentum=0.1, eps=1e-05)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
