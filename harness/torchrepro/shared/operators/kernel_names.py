"""What the names of the profiler's events say. Patterns cover the names of every release."""

from __future__ import annotations

import re
from collections.abc import Collection

_LIBRARIES = {
    "cudnn": re.compile(r"cudnn"),
    "onednn": re.compile(r"mkldnn"),
    "nnpack": re.compile(r"nnpack"),
    "flash": re.compile(r"flash_attention"),
    "efficient": re.compile(r"efficient_attention"),
    "fastpath": re.compile(r"_native_multi_head_attention|_transformer_encoder_layer_fwd"),
    "native": re.compile(
        r"slow_conv|conv_depthwise|native_\w+_norm|_thnn_fused|grid_sampler_\dd|^_ctc_loss"
        r"|_pool\dd|attention_math|^upsample|^reflection_pad|^affine_grid|_weight_norm"
    ),
}
_NOT_KERNELS = re.compile(r"^_use_|_available$|is_acceptable|flatten_weight|init_dropout")
FIRST_FACTOR = {"mm": 0, "bmm": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv_": 1, "addmv": 1}
"""The position of each matrix product's left factor."""
MOVES = {"to", "_to_copy", "copy_", "empty_strided", "detach", "type_as", "as_strided"}


def library_of(operator: str) -> str | None:
    if _NOT_KERNELS.search(operator):
        return None
    return next((name for name, pattern in _LIBRARIES.items() if pattern.search(operator)), None)


def hide_a_convolution(operators: Collection[str]) -> bool:
    """Whether one ran through a kernel that has no operator of its own."""
    return "_convolution" in operators and not any("conv" in e for e in operators if library_of(e))


def reach_cudnn(kind: str, kernels: Collection[str]) -> bool:
    """Whether its "conv" or its "rnn" ran."""
    return any(f"cudnn_{kind}" in name for name in kernels)
