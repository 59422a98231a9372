"""Each operator as a call of its public form, with sizes named so that any value is valid."""

from __future__ import annotations

import re
from collections.abc import Callable

from torchrepro.features.capture import sequence_replays
from torchrepro.model.call_cases import any_call
from torchrepro.model.call_cases.draft import Draft, Shape, literal
from torchrepro.model.call_cases.strides import tupled
from torchrepro.shared.calls.description import Call

_SPACE = {0: [], 1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
_PUBLIC = {
    "grid_sampler": "grid_sample",
    "scaled_dot_product_attention": "attention",
    "_native_multi_head_attention": "multihead_attention",
    "_transformer_encoder_layer_fwd": "encoder_layer",
    "_weight_norm": "weight_norm",
}


def public_name(call: Call) -> str:
    if call.is_overload:
        return call.name.strip("_")
    return _PUBLIC.get(call.operator, call.operator)


def draft(call: Call, *, has_values: bool = False) -> Draft:
    if call.is_overload:
        return any_call.draft(call, has_values=has_values, names_sizes=True)
    found = Draft(call, has_values=has_values)
    try:
        _writer(call)[1](found)
    except (LookupError, TypeError, ValueError, ZeroDivisionError):  # torch refused this call.
        found = Draft(call)
        found.set_up = ['make.skip("the arguments of this call fit no form of the operator")']
        found.step = ["y = None"]
    return found


def family(call: Call) -> str:
    return "other" if call.is_overload else _writer(call)[0]


def _writer(call: Call) -> tuple[str, Callable[[Draft], None]]:
    return next(each[1:] for each in _WRITERS if re.search(each[0], call.operator))


def _rank(call: Call) -> int:
    return int(re.findall(r"(\d)d", call.operator)[0])


def _image(d: Draft, channels: str = "channels") -> list[str]:
    """The axes of an input whose rank only its shape tells."""
    rank = len(d.call.tensors["input"].shape) - 2
    return ["batch", channels, *_SPACE.get(rank, [f"size{axis}" for axis in range(rank)])]


def _convolution(d: Draft) -> None:
    rank, groups = _rank(d.call), d.call.arguments.get("groups", 1)
    transposed = "transpose" in d.call.operator
    inputs, outputs, each_in, each_out = ("channels", "filters") * 2
    grouped = []
    if groups != 1:
        grouped = [f"groups={d.size('groups', groups)}"]
        each_in, each_out = "group_channels", "group_filters"
        inputs, outputs = f"groups * {each_in}", f"groups * {each_out}"
        whole, part = (*d.call.tensors["weight"].shape, 0, 0)[:2]
        d.size(each_out if transposed else each_in, part)
        d.size(each_in if transposed else each_out, whole // max(groups, 1))
    x = d.tensor("input", ["batch", inputs, *_SPACE[rank]])
    axes = [inputs, each_out] if transposed else [outputs, each_in]
    tensors = [x, d.tensor("weight", [*axes, *[""] * rank]), d.tensor("bias", [outputs])]
    rest = d.keywords(stride=1, padding=0, output_padding=0, dilation=1)
    d.calls(f"F.{d.call.operator}", *tensors, *rest, *grouped)


def _batch_norm(d: Draft) -> None:
    x = d.tensor("input", _image(d))
    mean = d.tensor("running_mean", ["channels"])
    variance = d.tensor("running_var", ["channels"], lambda shape: f"torch.rand({shape}) + 0.5")
    affine = [d.tensor(name, ["channels"]) for name in ("weight", "bias")]
    switch = "training" if d.call.operator == "batch_norm" else "use_input_stats"
    rest = d.keywords(switch, momentum=0.1, eps=1e-5)
    d.calls(f"F.{d.call.operator}", x, mean, variance, *affine, *rest)
    if d.call.arguments.get(switch):
        d.also_checked = [each for each in (mean, variance) if each != "None"]


def _group_norm(d: Draft) -> None:
    count = d.call.arguments["num_groups"]
    groups, channels = d.size("groups", count), "groups * group_channels"
    d.size("group_channels", (*d.call.tensors["input"].shape, 0, 0)[1] // max(count, 1))
    x = d.tensor("input", _image(d, channels))
    affine = [d.tensor(name, [channels]) for name in ("weight", "bias")]
    d.calls("F.group_norm", x, groups, *affine, *d.keywords(eps=1e-5))


def _layer_norm(d: Draft) -> None:
    shape = d.call.arguments["normalized_shape"]
    shape = shape if isinstance(shape, list) else [shape]
    inner = ["features"] if len(shape) == 1 else [f"features{axis}" for axis in range(len(shape))]
    outer = ["batch", "length", *(f"size{axis}" for axis in range(2, 64))]
    x = d.tensor(
        "input", [*outer[: max(len(d.call.tensors["input"].shape) - len(shape), 0)], *inner]
    )
    sizes = tupled([d.size(name, size) for name, size in zip(inner, shape, strict=True)])
    is_rms = d.call.operator == "rms_norm"
    affine = [d.tensor(name, inner) for name in ("weight", "bias")[: 1 if is_rms else 2]]
    rest = d.keywords("eps") if is_rms else d.keywords(eps=1e-5)
    if is_rms and not rest:  # Left out, it would follow the dtype, and differ in the reference.
        wide = d.call.tensors["input"].dtype == "float64"
        rest = [f"eps=torch.finfo(torch.float{64 if wide else 32}).eps"]
    d.calls(f"F.{d.call.operator}", x, sizes, *affine, *rest)


def _weight_norm(d: Draft) -> None:
    axes = [f"size{axis}" for axis in range(len(d.call.tensors["v"].shape))]
    tensors = [d.tensor("v", axes), d.tensor("g", axes)]
    d.calls("torch._weight_norm", *tensors, literal(d.call.arguments.get("dim", 0)))


def _pool(d: Draft) -> None:
    name = d.call.operator
    x = d.tensor("input", ["batch", "channels", *_SPACE[_rank(d.call)]])
    rest = d.keywords(
        "output_size",
        "kernel_size",
        "divisor_override",
        stride=None,
        padding=0,
        dilation=1,
        ceil_mode=False,
        count_include_pad=True,
    )
    if name.endswith("_with_indices"):  # Which of two equal elements wins is not specified.
        function = f"F.{name.removesuffix('_with_indices')}"
        d.calls(function, x, *rest, "return_indices=True", results="y, _")
    else:
        d.calls(f"F.{name}", x, *rest)


def _grid_sample(d: Draft) -> None:
    given = d.call.arguments
    axes = _image(d)
    is_narrow = "16" in d.call.tensors["input"].dtype and len(axes) in (4, 5)
    # 16 bits round a position, which must not count as a fault: no noise, and no rim to fall off.
    x = d.tensor("input", axes, _smooth if is_narrow else None)
    reach = 124 if is_narrow else 128
    # On this lattice float32 finds each position exactly, so no sample falls across a pixel's edge.
    grid = d.tensor(
        "grid",
        ["batch", *(f"out_{each}" for each in axes[2:]), ""],
        lambda shape: f"(torch.randint(-{reach}, {reach}, {shape}) + 0.5) / 128",
    )
    mode = ("bilinear", "nearest", "bicubic")[given["interpolation_mode"]]
    padding = ("zeros", "border", "reflection")[given["padding_mode"]]
    rest = [literal(mode), literal(padding), *d.keywords("align_corners")]
    d.calls("F.grid_sample", x, grid, *rest)


def _smooth(shape: Shape) -> str:
    space = shape.sizes[2:]
    corners = ", ".join([*shape.sizes[:2], *["2"] * len(space)])
    mode = "bilinear" if len(space) == 2 else "trilinear"
    return f'F.interpolate(torch.rand({corners}) + 1, {tupled(space)}, mode="{mode}")'


_WRITERS: list[tuple[str, str, Callable[[Draft], None]]] = [
    ("^conv", "conv", _convolution),
    ("^(batch|instance)_norm", "norm", _batch_norm),
    ("^group_norm", "norm", _group_norm),
    ("^(layer|rms)_norm", "norm", _layer_norm),
    ("^_weight_norm", "norm", _weight_norm),
    ("_pool", "pool", _pool),
    ("^grid_sampler", "sampling", _grid_sample),
    ("_cell$", "rnn", sequence_replays.cell),
    ("^(lstm|gru|rnn)", "rnn", sequence_replays.recurrent),
    ("^scaled_dot", "attention", sequence_replays.attention),
    ("^_native_multi_head", "attention", sequence_replays.multihead),
    ("^_transformer", "attention", sequence_replays.encoder_layer),
    ("^ctc_loss", "ctc", sequence_replays.ctc),
]
