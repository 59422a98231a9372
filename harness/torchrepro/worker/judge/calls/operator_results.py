"""Which of an operator's results are specified, and what each is called."""

from __future__ import annotations

import functools
from typing import Any, Union

import torch

from torchrepro.worker.judge.calls.operator_kinds import Invocation, tensors_in

Results = dict[str, Union[torch.Tensor, list[torch.Tensor]]]

# The results after so many are workspaces, or differ between devices and dtypes.
_SPECIFIED = {
    1: """_ctc_loss _cudnn_ctc_loss _embedding_bag _embedding_bag_forward_only log_sigmoid_forward
        multilabel_margin_loss_forward _linalg_det _linalg_solve_ex linalg_lstsq _fused_rms_norm
        _thnn_fused_gru_cell _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention
        _scaled_dot_product_cudnn_attention""",
    2: "_linalg_slogdet _thnn_fused_lstm_cell",
    3: "cudnn_batch_norm _batch_norm_with_update mkldnn_rnn_layer _cudnn_rnn",
}
_COUNTS = {name: count for count, names in _SPECIFIED.items() for name in names.split()}
_OVERWRITE = ("copy", "fill", "zero")
_STORE_BY_INDEX = {
    "index_put": "values",
    "_index_put_impl": "values",
    "_unsafe_index_put": "values",
    "scatter": "src",
    "index_copy": "source",
    "put": "source",
    "max_unpool2d": "self",
    "max_unpool3d": "self",
}


def named(call: Invocation, returned: Any) -> Results:
    """What a call returned, and the arguments that it wrote to."""
    names = _names(call.operator.function)
    values = returned if len(names) > 1 else [returned]
    found: Results = {}
    for place, (name, value) in enumerate(zip(names, values)):
        if value is None or not _is_specified(call, place):
            continue
        if isinstance(value, (list, tuple)):
            found[name] = tensors_in(value)
        else:
            found[name] = value if isinstance(value, torch.Tensor) else _as_tensor(value)
    for name in call.written_names:
        value = call.arguments.get(name)
        if name not in names and tensors_in(value):
            found[name] = value if isinstance(value, torch.Tensor) else tensors_in(value)
    return found


def flat(results: Results) -> dict[str, torch.Tensor]:
    """Those in a list are numbered, as `self0` and `self1`."""
    found = {}
    for name, value in results.items():
        if isinstance(value, list):
            found.update({f"{name}{place}": each for place, each in enumerate(value)})
        else:
            found[name] = value
    return found


def specified(call: Invocation) -> tuple[int, ...] | None:
    """The positions of the results that have a defined value, unless all of them do."""
    count = len(_names(call.operator.function))
    places = tuple(place for place in range(count) if _is_specified(call, place))
    return places if len(places) < count else None


def updated(call: Invocation) -> tuple[str, ...]:
    """The arguments whose new values build on their old ones. The others may hold anything."""
    if call.name in _OVERWRITE:
        return ()
    outs = _outs(call.operator.function)
    return tuple(name for name in call.written_names if name not in outs)


def is_statistic(call: Invocation, name: str) -> bool:
    """A norm's mean is often zero but for rounding, and only matters beside its deviation."""
    is_norm = call.name.endswith(("_norm", "_norm_legit", "_with_update"))
    return is_norm and name != _names(call.operator.function)[0]


def has_repeated_indices(call: Invocation) -> bool:
    """Whether it stores several values in one place, of which any one may stay."""
    source = _STORE_BY_INDEX.get(call.name)
    given = call.arguments
    if source is None or source not in given or given.get("accumulate") or given.get("reduce"):
        return False
    if source == "values":
        stored = torch.ops.aten.index.Tensor(given["self"], given["indices"]).numel()
    else:
        stored = (given["index"] if call.name == "scatter" else given[source]).numel()
    empty = torch.zeros_like(given["self"], dtype=torch.float32)
    marks = {name: empty.new_empty(0) for name in _outs(call.operator.function)}
    marks.update({"self": empty, source: torch.ones_like(given[source], dtype=torch.float32)})
    return bool(torch.count_nonzero(call.changed(marks).run()) < stored)


def _is_specified(call: Invocation, place: int) -> bool:
    given = call.arguments
    mask = given.get("output_mask") or given.get("grad_input_mask") or ()
    if place < len(mask):
        return bool(mask[place])
    if not place:
        return True
    if "batch_norm" in call.name and not call.name.endswith("backward"):
        is_training = given.get("training", "no_" not in call.name)
        if not is_training:
            return False
    if call.name.startswith("nll_loss") and not given["reduction"]:
        return False
    if call.name == "mkldnn_rnn_layer_backward" and not given["has_biases"]:
        return place not in (3, 4)
    if "unique" in call.name:
        return bool(call.given("return_inverse" if place == 1 else "return_counts"))
    return place < _COUNTS.get(call.name, place + 1)


@functools.cache
def _outs(function: Any) -> tuple[str, ...]:
    arguments = function._schema.arguments
    return tuple(
        e.name for e in arguments if e.kwarg_only and e.alias_info and e.alias_info.is_write
    )


@functools.cache
def _names(function: Any) -> tuple[str, ...]:
    """A result that is an argument has that argument's name."""
    schema = function._schema
    written = [e for e in schema.arguments if e.alias_info and e.alias_info.is_write]
    names = []
    for place, each in enumerate(schema.returns):
        sets = each.alias_info.before_set if each.alias_info else None
        same = (e.name for e in written if e.alias_info.before_set == sets)
        own = each.name or ("output" if len(schema.returns) == 1 else f"output{place}")
        names.append(next(same, own))
    return tuple(names)


def _as_tensor(number: Any) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
