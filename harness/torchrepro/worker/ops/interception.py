"""Intercepting torch's convolution, norm, RNN, attention and pooling operators.

The built-in functions themselves are replaced. A function mode would turn the transformer fast
path off, and a dispatch mode sees a call only once its backend has been chosen.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Optional

import torch
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

Handler = Callable[["LiveCall"], Any]

_RNN = "hx params has_biases num_layers dropout train bidirectional"
_STATISTICS = "input weight bias running_mean running_var"
_PROJECTIONS = "embed_dim num_heads in_proj_weight in_proj_bias out_proj_weight out_proj_bias"
_SIGNATURES = {
    "conv#d": "input weight bias stride padding dilation groups",
    "conv_transpose#d": "input weight bias stride padding output_padding groups dilation",
    "batch_norm": f"{_STATISTICS} training momentum eps cudnn_enabled",
    "instance_norm": f"{_STATISTICS} use_input_stats momentum eps cudnn_enabled",
    "group_norm": "input num_groups weight bias eps cudnn_enabled",
    "layer_norm": "input normalized_shape weight bias eps cudnn_enable",
    "rms_norm": "input normalized_shape weight eps",
    "_weight_norm": "v g dim",
    "lstm gru rnn_tanh rnn_relu": f"input {_RNN} batch_first",
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": "input hx w_ih w_hh b_ih b_hh",
    "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal",
    "_native_multi_head_attention": (
        f"query key value {_PROJECTIONS} mask need_weights average_attn_weights mask_type"
    ),
    "_transformer_encoder_layer_fwd": (
        f"src {_PROJECTIONS} use_gelu norm_first eps norm1_weight norm1_bias norm2_weight "
        "norm2_bias linear1_weight linear1_bias linear2_weight linear2_bias mask mask_type"
    ),
    "max_pool#d max_pool#d_with_indices": "input kernel_size stride padding dilation ceil_mode",
    "avg_pool#d": "input kernel_size stride padding ceil_mode count_include_pad divisor_override",
    "adaptive_avg_pool#d adaptive_max_pool#d": "input output_size",
    "ctc_loss": "log_probs targets input_lengths target_lengths blank reduction zero_infinity",
    "grid_sampler": "input grid interpolation_mode padding_mode align_corners",
}
_PACKED = f"input batch_sizes {_RNN}".split()
_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
_handler: Optional[Handler] = None  # noqa: UP045


class Operator:
    """One built-in function's stand-in. It compares, hashes and pickles as the original."""

    def __init__(self, original: Any, parameters: list[str]) -> None:
        self.original = original
        self.parameters = parameters
        self.name: str = original.__name__
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _compiling() or _handler is None:
            return self.original(*args, **kwargs)
        given = (*args, *kwargs.values())
        if has_torch_function(given):  # A subclass may ask `func is F.conv2d`.
            return handle_torch_function(self, given, *args, **kwargs)
        return _handler(LiveCall(self, args, kwargs))

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()

    def __repr__(self) -> str:
        return repr(self.original)


class LiveCall:
    """A call that the program is about to make, with its real tensors by parameter name."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = operator.parameters
        if "params" in names and len(args) > 3 and not isinstance(args[3], bool):
            names = _PACKED
        self.name = operator.name
        self.arguments = {**dict(zip(names, args)), **kwargs}
        self._original, self._args, self._kwargs = operator.original, args, kwargs

    def run(self, changes: Mapping[str, Any] | None = None) -> Any:
        if not changes:
            return self._original(*self._args, **self._kwargs)
        changed = {**self.arguments, **changes}
        named = {name: changed.pop(name) for name in self._kwargs}
        return self._original(*changed.values(), **named)


@functools.cache
def _places() -> list[tuple[Any, Operator]]:
    """The stand-ins are never freed, since TorchScript knows built-in functions by address."""
    found: dict[Any, Operator] = {}
    places = []
    homes = (torch, torch._VF, torch._C._nn, F, sys.modules["torch.nn.utils.weight_norm"])
    for patterns, parameters in _SIGNATURES.items():
        for name in {each.replace("#", rank) for each in patterns.split() for rank in "123"}:
            for home in homes:
                original = getattr(home, name, None)
                if inspect.isbuiltin(original):
                    operator = found.setdefault(original, Operator(original, parameters.split()))
                    places.append((home, operator))
    for original, operator in found.items():
        if symbol := torch.jit._builtins._find_builtin(original):
            torch.jit._builtins._register_builtin(operator, symbol)
    return places


@contextlib.contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Inside, `handler` gets each call, from every thread, and must run it."""
    global _handler
    if _handler is not None:
        raise RuntimeError("torchrepro is already capturing in this process")
    _handler = handler
    for home, operator in _places():
        setattr(home, operator.name, operator)
    try:
        yield
    finally:
        _handler = None
        for home, operator in _places():
            if getattr(home, operator.name) is operator:
                setattr(home, operator.name, operator.original)
