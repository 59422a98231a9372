"""The replays of recurrent layers, attention and CTC, with valid masks, labels and lengths."""

from __future__ import annotations

import functools

from torchrepro.model.call_cases.draft import Draft, Shape, literal

_PROJECTIONS = ["in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias"]
_WIDTH = "heads * head_size"


def recurrent(d: Draft) -> None:
    given, tensors, name = d.call.arguments, d.call.tensors, d.call.operator
    packed = "batch_sizes" in tensors
    order = ["batch", "steps"] if given.get("batch_first") else ["steps", "batch"]
    x = d.tensor("input", ["rows", "features"] if packed else [*order, "features"])
    gates = {"lstm": 4, "gru": 3}.get(name, 1)
    rows, width = tensors["params0"].shape
    features, hidden = d.size("features", width), d.size("hidden", rows // gates)
    layers = d.size("layers", given["num_layers"])
    stack = "2 * layers" if given["bidirectional"] else "layers"
    options = d.keywords(batch_first=False, dropout=0, bidirectional=False)
    if not given["has_biases"]:
        options.append("bias=False")
    if name == "rnn_relu":
        options.append('nonlinearity="relu"')
    if name == "lstm":
        projected = tensors["params1"].shape[1]
        narrow = "projected" if projected != rows // gates else "hidden"
        if narrow == "projected":
            options.append(f"proj_size={d.size(narrow, projected)}")
        h0 = d.tensor("hx0", [stack, "batch", narrow], variable="h0")
        state = f"({h0}, {d.tensor('hx1', [stack, 'batch', 'hidden'], variable='c0')})"
    else:
        state = d.tensor("hx", [stack, "batch", "hidden"], variable="h0")
    code = f"nn.{name.partition('_')[0].upper()}({', '.join([features, hidden, layers, *options])})"
    weights = [each for each in tensors if each.startswith("params")]
    d.module("rnn", code, weights, "" if given["train"] else ".eval()")
    d.outputs = ["y", "h", "c"][: 3 if name == "lstm" else 2]
    last = "(h, c)" if name == "lstm" else "h"
    if packed:
        steps = d.size("steps", tensors["batch_sizes"].count)
        rest = f"(rows - batch + i) // ({steps} - 1) for i in reversed(range({steps} - 1))"
        sizes = f'saved("batch_sizes", ({steps},))' if d.has_values else None
        d.set_up.append(f"batch_sizes = {sizes or f'torch.tensor([batch, *({rest})])'}")
        d.set_up.append("assert batch_sizes.sum() == rows and batch_sizes.max() == batch")
        x = f"nn.utils.rnn.PackedSequence({x}, batch_sizes)"
    d.calls("rnn", x, state, results=f"{'(y, *_)' if packed else 'y'}, {last}")


def cell(d: Draft) -> None:
    name = d.call.operator
    gates = {"lstm_cell": "4 * hidden", "gru_cell": "3 * hidden"}.get(name, "hidden")
    x = d.tensor("input", ["batch", "features"])
    if name == "lstm_cell":
        h0 = d.tensor("hx0", ["batch", "hidden"], variable="h0")
        state = f"({h0}, {d.tensor('hx1', ['batch', 'hidden'], variable='c0')})"
        d.outputs = ["h", "c"]
    else:
        state = d.tensor("hx", ["batch", "hidden"], variable="h0")

    def small(shape: Shape) -> str:  # Larger weights would saturate the gates.
        return f"torch.randn({shape}) / {d.call.tensors['w_hh'].shape[-1] ** 0.5:.3g}"

    weights = [
        d.tensor("w_ih", [gates, "features"], small),
        d.tensor("w_hh", [gates, "hidden"], small),
        d.tensor("b_ih", [gates]),
        d.tensor("b_hh", [gates]),
    ]
    d.calls(f"torch.{name}", x, state, *weights, results=", ".join(d.outputs))


def attention(d: Draft) -> None:
    shapes = {name: each.shape for name, each in d.call.tensors.items()}
    rank = len(shapes["query"])
    outer = ["batch", "heads"] if rank > 3 else ["batch"]
    shared = outer
    if rank > 3 and len(shapes["key"]) > 3 and 1 < shapes["key"][-3] < shapes["query"][-3]:
        d.size("key_heads", shapes["key"][-3])
        d.size("group_heads", shapes["query"][-3] // shapes["key"][-3])
        outer, shared = ["batch", "key_heads * group_heads"], ["batch", "key_heads"]
    same = shapes["value"][-1:] == shapes["query"][-1:]
    tensors = [
        d.tensor("query", [*outer, "queries", "head_size"]),
        d.tensor("key", [*shared, "keys", "head_size"]),
        d.tensor("value", [*shared, "keys", "head_size" if same else "value_size"]),
    ]
    if "attn_mask" in shapes:
        is_bool = d.call.tensors["attn_mask"].dtype == "bool"
        axes = [*outer, "queries", "keys"]
        tensors.append(d.tensor("attn_mask", axes, _allowed if is_bool else None, "mask"))
    rest = d.keywords("scale", dropout_p=0, is_causal=False, enable_gqa=False)
    d.calls("F.scaled_dot_product_attention", *tensors, *rest)


def multihead(d: Draft) -> None:
    """The inference fast path. Through its module, the reference takes the ordinary path."""
    given = d.call.arguments
    heads = _heads(d)
    x = d.tensor("query", ["batch", "length", _WIDTH], variable="x")
    others = [x, x]
    if not given["self_attention"]:
        others = [d.tensor(name, ["batch", "keys", _WIDTH]) for name in ("key", "value")]
    code = f"nn.MultiheadAttention({_WIDTH}, {heads}, batch_first=True)"
    d.module("layer", code, _PROJECTIONS, ".eval()")
    rest = [*_mask(d, ""), *d.keywords(need_weights=True, average_attn_weights=True)]
    d.outputs = ["y", "weights"] if given.get("need_weights", True) else ["y"]
    d.calls("layer", x, *others, *rest, results=", ".join([*d.outputs, "_"][:2]))


def encoder_layer(d: Draft) -> None:
    given = d.call.arguments
    heads = _heads(d)
    x = d.tensor("src", ["batch", "length", _WIDTH], variable="x")
    inner = d.size("hidden", d.call.tensors["linear1_weight"].shape[0])
    options = ['activation="gelu"'] if given["use_gelu"] else []
    options += d.keywords(norm_first=False)
    options += [f"layer_norm_eps={literal(given['eps'])}", "batch_first=True"]
    parts = ("linear1", "linear2", "norm1", "norm2")
    weights = [*_PROJECTIONS, *(f"{part}_{each}" for part in parts for each in ("weight", "bias"))]
    code = f"nn.TransformerEncoderLayer({_WIDTH}, {heads}, {inner}, {', '.join(options)})"
    d.module("layer", code, weights, ".eval()")
    d.calls("layer", x, *_mask(d, "src_"))


def ctc(d: Draft) -> None:
    given, tensors = d.call.arguments, d.call.tensors
    shape = tensors["log_probs"].shape
    axes = ["frames", "batch", "classes"] if len(shape) == 3 else ["frames", "classes"]
    x = d.tensor("log_probs", axes, lambda shape: f"torch.randn({shape}).log_softmax(-1)")
    batch = "batch" if len(shape) == 3 else "1"
    is_flat = len(tensors["targets"].shape) == 1
    blank = given.get("blank", 0)
    blank = "classes - 1" if blank and blank == shape[-1] - 1 else str(blank)
    targets = d.tensor(
        "targets",
        ["labels"] if is_flat else ["batch", "labels"],
        lambda shape: (
            f"torch.randint(1, classes, {shape})"
            if blank == "0"
            else f"(torch.randint(1, classes, {shape}) + {blank}) % classes"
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
    reduction = literal(("none", "mean", "sum")[given.get("reduction", 1)])
    rest = [f"blank={blank}", f"reduction={reduction}", *d.keywords(zero_infinity=False)]
    d.calls("F.ctc_loss", x, targets, *lengths, *rest)


def _listed(code: str, shape: Shape) -> str:
    return f"torch.tensor({code})" + ("" if len(shape.sizes) == 1 else f".view({shape})")


def _allowed(shape: Shape) -> str:
    """The first key is always allowed: a row with none is NaN on some backends."""
    return f"(torch.rand({shape}) < 0.8).index_fill(-1, torch.tensor(0), True)"


def _heads(d: Draft) -> str:
    count = d.call.arguments["num_heads"]
    d.size("head_size", d.call.arguments["embed_dim"] // count)
    return d.size("heads", count)


def _mask(d: Draft, prefix: str) -> list[str]:
    """The module merged its masks into one of floats, in which -inf is True."""
    layout = d.call.tensors.get("mask")
    if layout is None:
        return []
    is_padding = d.call.arguments.get("mask_type") == 1
    axes = ["batch", "length"] if is_padding else ["batch", "heads", "length", "length"]

    def hidden(shape: Shape) -> str:
        if layout.dtype == "bool":
            return f"~{_allowed(shape)}"
        return f'torch.zeros({shape}).masked_fill(~{_allowed(shape)}, float("-inf"))'

    mask = d.tensor("mask", axes, hidden)
    if len(layout.shape) == 4:
        mask += ".flatten(0, 1)"
    if not prefix:  # Attention alone takes the fast path only with a boolean mask.
        mask += ".bool()"
    return [f"{prefix}key_padding_mask={mask}" if is_padding else f"{prefix or 'attn_'}mask={mask}"]
