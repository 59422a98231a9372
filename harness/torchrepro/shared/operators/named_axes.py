"""The public functions that `capture` records whole, and the names of their axes.

A size with a name becomes an argument of the case, which `shrink` reduces. So the names must tie
the axes together in such a way that any values give a valid call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchrepro.shared.operators import formats
from torchrepro.shared.operators.table import traits_of

Given = Mapping[str, Any]
"""A call's arguments by parameter. A tensor is anything with a `shape` and a `dtype`."""
StandIn = Literal["mask", "grid", "inner grid", "smooth image"]

_SPACE = {0: [], 1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}


@dataclass(frozen=True)
class NamedAxes:
    of: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each tensor, the names of its last axes. One may be a product, or empty."""
    factors: Mapping[str, int] = field(default_factory=dict)
    """The sizes that stand only in products."""
    spelt_in: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The arguments that repeat sizes, with the name of each."""
    stand_ins: Mapping[str, StandIn] = field(default_factory=dict)
    """The tensors for which the usual made-up values would not do."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The options that a case leaves out at these values."""
    results: Sequence[str] = ("y",)
    batch_in_results: Sequence[int] = (0, 0)
    """The batch's axis in each result. It is empty if the samples are not independent."""
    has_channels: bool = False
    """Whether its kernels depend on the input being channels-last."""

    def batch_in(self, parameter: str, rank: int) -> int | None:
        """The batch's axis in a tensor of so many axes."""
        names = self.of.get(parameter, ())
        axis = rank - len(names) + names.index("batch") if "batch" in names else -1
        return axis if axis >= 0 else None


@dataclass(frozen=True)
class FunctionForm:
    name: str
    """What its cases are called."""
    family: str
    axes: Callable[[str, Given], NamedAxes]
    layer: Literal["recurrent", "multihead", "encoder", "ctc"] | None = None
    """Its case needs more than tensors: a layer that holds its weights, or fitting lengths."""


def axes_of(function: str, given: Given) -> NamedAxes | None:
    """None for any other function, and for arguments that torch will refuse."""
    try:
        return FORMS[function].axes(function, given)
    except (LookupError, AttributeError, TypeError, ValueError, ZeroDivisionError):
        return None


def _image(given: Given, channels: str = "channels") -> list[str]:
    rank = len(given["input"].shape) - 2
    return ["batch", channels, *_SPACE.get(rank, [f"size{axis}" for axis in range(rank)])]


def _convolution(function: str, given: Given) -> NamedAxes:
    groups, is_transposed = given.get("groups", 1), "transpose" in function
    first, second = ("channels", "filters") if is_transposed else ("filters", "channels")
    all_of, each_of, factors = "{}", "{}", {}
    if groups != 1:
        all_of, each_of = "groups * group_{}", "group_{}"
        whole, part = given["weight"].shape[:2]
        factors = {"groups": groups, f"group_{first}": whole // groups, f"group_{second}": part}
    space = _SPACE[traits_of(function).rank]
    axes = {
        "input": ["batch", all_of.format("channels"), *space],
        "weight": [all_of.format(first), each_of.format(second), *[""] * len(space)],
        "bias": [all_of.format("filters")],
    }
    spelt_in = {"groups": ["groups"]} if factors else {}
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
    return NamedAxes(axes, factors, spelt_in, defaults=defaults, has_channels=True)


def _batch_norm(_: str, given: Given) -> NamedAxes:
    axes = dict.fromkeys(("running_mean", "running_var", "weight", "bias"), ("channels",))
    keeps_averages = given.get("use_input_stats") and given.get("running_mean") is not None
    found = NamedAxes({"input": _image(given), **axes}, has_channels=True)
    return replace(found, batch_in_results=()) if given.get("training") or keeps_averages else found


def _group_norm(_: str, given: Given) -> NamedAxes:
    groups, channels = given["num_groups"], "groups * group_channels"
    axes = {"input": _image(given, channels), "weight": [channels], "bias": [channels]}
    factors = {"groups": groups, "group_channels": given["input"].shape[1] // groups}
    return NamedAxes(axes, factors, {"num_groups": ["groups"]}, has_channels=True)


def _layer_norm(_: str, given: Given) -> NamedAxes:
    shape = given["normalized_shape"]
    count = 1 if isinstance(shape, int) else len(shape)
    inner = ["features"] if count == 1 else [f"features{axis}" for axis in range(count)]
    outer = [
        ("batch", "length")[axis] if axis < 2 else f"size{axis}"
        for axis in range(len(given["input"].shape) - count)
    ]
    axes = {"input": [*outer, *inner], "weight": inner, "bias": inner}
    return NamedAxes(axes, spelt_in={"normalized_shape": inner})


def _weight_norm(_: str, given: Given) -> NamedAxes:
    names = [f"size{axis}" for axis in range(len(given["v"].shape))]
    return NamedAxes({"v": names, "g": names})


def _pool(function: str, given: Given) -> NamedAxes:
    axes = {"input": ["batch", "channels", *_SPACE[traits_of(function).rank]]}
    # The indices are not compared, since it is open which of two equal elements wins.
    results = ("y", "_") if given.get("return_indices") else ("y",)
    defaults = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    return NamedAxes(axes, defaults=defaults, results=results, has_channels=True)


def _grid_sample(_: str, given: Given) -> NamedAxes:
    image = _image(given)
    axes = {"input": image, "grid": ["batch", *(f"out_{each}" for each in image[2:]), ""]}
    if str(given["input"].dtype).removeprefix("torch.") in formats.HALVES and len(image) in (4, 5):
        # 16 bits round a position, which is no fault. So it meets no noise, and no rim.
        return NamedAxes(axes, stand_ins={"input": "smooth image", "grid": "inner grid"})
    return NamedAxes(axes, stand_ins={"grid": "grid"})


def _cell(_: str, given: Given) -> NamedAxes:
    rows, hidden = given["w_hh"].shape
    gates = "hidden" if rows == hidden else f"{rows // hidden} * hidden"
    axes = {
        "input": ["batch", "features"],
        **{name: ["batch", "hidden"] for name in ("hx", "hx0", "hx1")},
        **{"w_ih": [gates, "features"], "w_hh": [gates, "hidden"]},
        **{"b_ih": [gates], "b_hh": [gates]},
    }
    return NamedAxes(axes, results=("h", "c") if isinstance(given["hx"], (list, tuple)) else ("y",))


def _recurrent(_: str, given: Given) -> NamedAxes:
    if "batch_sizes" in given:
        return NamedAxes({"data": ["rows", "features"]})
    order = ["batch", "steps"] if given["batch_first"] else ["steps", "batch"]
    axes = {"input": [*order, "features"], "hx": ["", "batch", ""]}
    return NamedAxes(axes, batch_in_results=(order.index("batch"), 1, 1))


def _attention(_: str, given: Given) -> NamedAxes:
    query, key, value = (given[each].shape for each in ("query", "key", "value"))
    outer = shared = ["batch", "heads"] if len(query) > 3 else ["batch"]
    factors = {}
    if len(query) > 3 and len(key) > 3 and 1 < key[-3] < query[-3]:
        factors = {"key_heads": key[-3], "group_heads": query[-3] // key[-3]}
        outer, shared = ["batch", "key_heads * group_heads"], ["batch", "key_heads"]
    axes = {
        "query": [*outer, "queries", "head_size"],
        "key": [*shared, "keys", "head_size"],
        "value": [*shared, "keys", "head_size" if value[-1] == query[-1] else "value_size"],
        "attn_mask": [*outer, "queries", "keys"],
    }
    found = NamedAxes(axes, factors, batch_in_results=(max(len(query) - 4, 0),))
    is_bool = str(getattr(given.get("attn_mask"), "dtype", "")).endswith("bool")
    return replace(found, stand_ins={"attn_mask": "mask"}) if is_bool else found


def _unnamed(_: str, given: Given) -> NamedAxes:
    return NamedAxes()


def _forms(patterns: str, *form: Any) -> dict[str, FunctionForm]:
    names = {each.replace("#", rank) for each in patterns.split() for rank in "123"}
    return {name: FunctionForm(name, *form) for name in names}


FORMS = {
    **_forms("conv#d conv_transpose#d", "conv", _convolution),
    **_forms("batch_norm instance_norm", "norm", _batch_norm),
    **_forms("group_norm", "norm", _group_norm),
    **_forms("layer_norm rms_norm", "norm", _layer_norm),
    "_weight_norm": FunctionForm("weight_norm", "norm", _weight_norm),
    **_forms("avg_pool#d max_pool#d max_pool#d_with_indices", "pool", _pool),
    **_forms("adaptive_avg_pool#d adaptive_max_pool#d", "pool", _pool),
    **_forms("adaptive_max_pool#d_with_indices", "pool", _pool),
    "grid_sample": FunctionForm("grid_sample", "sampling", _grid_sample),
    "grid_sampler": FunctionForm("grid_sample", "sampling", _grid_sample),
    **_forms("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "rnn", _cell),
    **_forms("lstm gru rnn_tanh rnn_relu", "rnn", _recurrent, "recurrent"),
    "scaled_dot_product_attention": FunctionForm("attention", "attention", _attention),
    "_native_multi_head_attention": FunctionForm(
        "multihead_attention", "attention", _unnamed, "multihead"
    ),
    "_transformer_encoder_layer_fwd": FunctionForm(
        "encoder_layer", "attention", _unnamed, "encoder"
    ),
    "ctc_loss": FunctionForm("ctc_loss", "ctc", _unnamed, "ctc"),
}
"""By the function's own name, since torch has most of them in two places."""

RECURRENT_LAYERS = {
    "lstm": ("nn.LSTM", 4, []),
    "gru": ("nn.GRU", 3, []),
    "rnn_tanh": ("nn.RNN", 1, []),
    "rnn_relu": ("nn.RNN", 1, ['nonlinearity="relu"']),
}
"""The layer that calls each, its number of gates, and the options that choose it."""
