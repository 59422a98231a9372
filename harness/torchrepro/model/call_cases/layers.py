"""The cases of calls that need more than tensors: a layer with weights, or lengths that fit."""

import functools
from collections.abc import Sequence

from torchrepro.model.call_cases.draft import Draft
from torchrepro.shared.calls.description import tensor_names
from torchrepro.shared.calls.expressions import literal, stand_in, tupled
from torchrepro.shared.operators.named_axes import RECURRENT_LAYERS, NamedAxes

_PROJECTIONS = ["qkv_weight", "qkv_bias", "proj_weight", "proj_bias"]
_WIDTH = "heads * head_size"


def _recurrent(d: Draft) -> None:
    given, tensors = d.call.arguments, d.call.tensors
    layer, gates, options = RECURRENT_LAYERS[d.call.name]
    packed, first = "batch_sizes" in tensors, next(iter(tensors))
    x = d.tensor(first, (d.call.axes or NamedAxes()).of[first], variable="x")
    rows, width = tensors["params0"].shape
    features, hidden = d.size("features", width), d.size("hidden", rows // gates)
    layers = d.size("layers", given["num_layers"])
    stack = "2 * layers" if given["bidirectional"] else "layers"
    options = [*d.keywords(batch_first=False, dropout=0, bidirectional=False), *options]
    if not given["has_biases"]:
        options.append("bias=False")
    projected = tensors["params1"].shape[1]
    narrow = "projected" if projected != rows // gates else "hidden"
    if narrow == "projected":
        options.append(f"proj_size={d.size(narrow, projected)}")
    states = [
        d.tensor(name, [stack, "batch", (narrow, "hidden")[at]], variable=("h0", "c0")[at])
        for at, name in enumerate(tensor_names(given["hx"]))
    ]
    code = f"{layer}({', '.join([features, hidden, layers, *options])})"
    d.module("rnn", code, tensor_names(given["params"]), "" if given["train"] else ".eval()")
    d.outputs = ["y", "h", "c"][: 1 + len(states)]
    state, last = (tupled(states), "(h, c)") if states[1:] else (states[0], "h")
    if packed:
        steps = d.size("steps", tensors["batch_sizes"].count)
        rest = f"(rows - batch + i) // ({steps} - 1) for i in reversed(range({steps} - 1))"
        sizes = f'saved("batch_sizes", ({steps},))' if d.has_values else None
        d.set_up.append(f"batch_sizes = {sizes or f'torch.tensor([batch, *({rest})])'}")
        d.set_up.append("assert batch_sizes.sum() == rows and batch_sizes.max() == batch")
        x = f"nn.utils.rnn.PackedSequence({x}, batch_sizes)"
    d.calls("rnn", x, state, results=f"{'(y, *_)' if packed else 'y'}, {last}")


def _multihead(d: Draft) -> None:
    """The inference fast path. Through its module, the reference takes the ordinary path."""
    given = d.call.arguments
    heads = _heads(d, given["num_head"])
    x = d.tensor("query", ["batch", "length", _WIDTH], variable="x")
    others = [
        x if name == "query" else d.tensor(name, ["batch", "keys", _WIDTH])
        for name in tensor_names([given["key"], given["value"]])
    ]
    code = f"nn.MultiheadAttention({_WIDTH}, {heads}, batch_first=True)"
    d.module("layer", code, _PROJECTIONS, ".eval()")
    rest = [*_mask(d, ""), *d.keywords(need_weights=True, average_attn_weights=True)]
    d.outputs = ["y", "weights"] if given.get("need_weights", True) else ["y"]
    d.calls("layer", x, *others, *rest, results=", ".join([*d.outputs, "_"][:2]))


def _encoder_layer(d: Draft) -> None:
    given = d.call.arguments
    heads = _heads(d, given["num_heads"])
    x = d.tensor("src", ["batch", "length", _WIDTH], variable="x")
    inner = d.size("hidden", d.call.tensors["ffn_weight_1"].shape[0])
    options = ['activation="gelu"'] if given["use_gelu"] else []
    options += d.keywords(norm_first=False)
    options += [f"layer_norm_eps={literal(given['eps'])}", "batch_first=True"]
    parts = ("ffn_{}_1", "ffn_{}_2", "norm_{}_1", "norm_{}_2")
    weights = [*_PROJECTIONS, *(part.format(each) for part in parts for each in ("weight", "bias"))]
    code = f"nn.TransformerEncoderLayer({_WIDTH}, {heads}, {inner}, {', '.join(options)})"
    d.module("layer", code, weights, ".eval()")
    d.calls("layer", x, *_mask(d, "src_"))


def _ctc(d: Draft) -> None:
    given, tensors = d.call.arguments, d.call.tensors
    shape = tensors["log_probs"].shape
    axes = ["frames", "batch", "classes"] if len(shape) == 3 else ["frames", "classes"]
    x = d.tensor("log_probs", axes, lambda sizes: f"torch.randn({tupled(sizes)}).log_softmax(-1)")
    batch = "batch" if len(shape) == 3 else "1"
    is_flat = len(tensors["targets"].shape) == 1
    blank = given.get("blank", 0)
    blank = "classes - 1" if blank and blank == shape[-1] - 1 else str(blank)
    targets = d.tensor(
        "targets",
        ["labels"] if is_flat else ["batch", "labels"],
        lambda sizes: (
            f"torch.randint(1, classes, {tupled(sizes)})"
            if blank == "0"
            else f"(torch.randint(1, classes, {tupled(sizes)}) + {blank}) % classes"
        ),
    )
    labels = d.size("labels", tensors["targets"].shape[-1])
    short = "frames" if given["whole_inputs"] else "frames - 1"
    lengths = {
        "input_lengths": f"[{short}] + [frames] * ({batch} - 1)",
        "target_lengths": f"[({labels} + i) // {batch} for i in range({batch})]"
        if is_flat
        else f"[min({labels}, max(frames // 2 - 1, 1))] * {batch}",
    }
    for name, code in lengths.items():
        if name in tensors:
            d.tensor(name, ["batch"], functools.partial(_listed, code))
        else:
            saved = f'saved("{name}", ({batch},)).tolist()'
            d.set_up.append(f"{name} = {saved if d.has_values else code}")
    reduction = given.get("reduction", 1)  # The built-in function takes its number.
    reduction = literal(("none", "mean", "sum")[reduction] if type(reduction) is int else reduction)
    rest = [f"blank={blank}", f"reduction={reduction}", *d.keywords(zero_infinity=False)]
    d.calls("F.ctc_loss", x, targets, *lengths, *rest)


def _listed(code: str, sizes: Sequence[str]) -> str:
    return f"torch.tensor({code})" + ("" if len(sizes) == 1 else f".view({tupled(sizes)})")


def _heads(d: Draft, count: int) -> str:
    d.size("head_size", d.call.arguments["embed_dim"] // count)
    return d.size("heads", count)


def _mask(d: Draft, prefix: str) -> list[str]:
    """The module merged its masks into one of floats, in which -inf is True."""
    layout = d.call.tensors.get("mask")
    if layout is None:
        return []
    is_padding = d.call.arguments.get("mask_type") == 1
    axes = ["batch", "length"] if is_padding else ["batch", "heads", "length", "length"]

    def hidden(sizes: Sequence[str]) -> str:
        mask = f"~{stand_in('mask', sizes)}"
        if layout.dtype == "bool":
            return mask
        return f'torch.zeros({tupled(sizes)}).masked_fill({mask}, float("-inf"))'

    mask = d.tensor("mask", axes, hidden)
    if len(layout.shape) == 4:
        mask += ".flatten(0, 1)"
    if not prefix:  # Attention alone takes the fast path only with a boolean mask.
        mask += ".bool()"
    return [f"{prefix}key_padding_mask={mask}" if is_padding else f"{prefix or 'attn_'}mask={mask}"]


WRITERS = {"recurrent": _recurrent, "multihead": _multihead, "encoder": _encoder_layer, "ctc": _ctc}
