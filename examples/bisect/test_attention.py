"""torchrepro bisect --ladder conda-cpu --with einops -- pytest test_attention.py"""

import torch
from attention import attend


def test_the_shape_is_kept():
    assert attend(torch.randn(1, 4, 16), torch.randn(1, 4, 16)).shape == (1, 4, 16)


def test_nan_reaches_the_output():
    y = attend(torch.full((1, 4, 16), torch.nan), torch.randn(1, 4, 16))
    assert y.isnan().all(), "the NaN was lost, so a bad step would not be skipped"
