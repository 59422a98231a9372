"""Attention, with each kind of mask, shared heads, and each kernel that torch can choose."""

from __future__ import annotations

from dataclasses import replace

from torchrepro.shared.calls.description import Call, Layout
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates

_KERNELS = ("cudnn", "flash", "mem_efficient", "math")
_WIDTHS = (1, 3, 4, 8, 8, 16, 24, 32, 40, 64, 64, 72, 128, 136, 256)
_FAST_PATH = """\
def multihead_attention(x, in_weight, in_bias, out_weight, out_bias, padding, heads, need_weights):
    layer = nn.MultiheadAttention(x.size(-1), heads, batch_first=True).eval()
    layer.in_proj_weight, layer.in_proj_bias = nn.Parameter(in_weight), nn.Parameter(in_bias)
    layer.out_proj.weight, layer.out_proj.bias = nn.Parameter(out_weight), nn.Parameter(out_bias)
    with torch.no_grad():
        y, weights = layer(x, x, x, key_padding_mask=padding, need_weights=need_weights)
    return (y, weights) if need_weights else y
"""


@generates("scaled_dot_product_attention", weight=25)
def attention(name: str, draw: CallSampler) -> Call:
    if draw.device == "cuda" and draw.chance(0.6):  # Two of the kernels take nothing wider.
        draw.dtype = draw.one("float16", "bfloat16")
    batch, heads = draw.size(), draw.one(1, 1, 2, 3, 4)
    queries = draw.size()
    keys = queries if draw.chance(0.4) else draw.size(1)
    width = draw.one(*_WIDTHS)
    sharing = draw.one(2, 3) if draw.chance(0.15) else 1
    draw.fits(batch * heads * sharing * queries * keys / 4)
    draw.work(batch * heads * sharing * queries * keys * width / 4)
    options: dict[str, object] = {}
    if draw.chance(0.3):
        options["is_causal"] = True
    elif draw.chance(0.6):
        options["attn_mask"] = _mask(draw, [batch, heads * sharing, queries], keys)
    if draw.chance(0.15):
        options["scale"] = draw.one(0.05, 0.25)
    if sharing > 1:
        options["enable_gqa"] = True
    call = draw.call(
        F + name,
        query=draw.tensor(batch, heads * sharing, queries, width),
        key=draw.tensor(batch, heads, keys, width),
        value=draw.tensor(batch, heads, keys, width if draw.chance(0.8) else draw.one(*_WIDTHS)),
        **options,
    )
    if draw.device == "cpu" or draw.chance(0.25):
        return call
    kept = draw.one(*_KERNELS[:3])  # Math stays on, to take what that kernel refuses.
    off = tuple(each for each in _KERNELS[:3] if each != kept)
    return replace(call, flags=replace(call.flags, attention_off=off))


def _mask(draw: CallSampler, rows: list[int], keys: int) -> Layout:
    shape = [size if draw.chance(0.6) else 1 for size in rows][draw.one(0, 0, 2) :]
    if draw.chance():
        return draw.tensor(*shape, keys, dtype=draw.dtype if draw.chance(0.85) else "float32")
    return draw.tensor(*shape, keys, dtype="bool", items=_never_all(draw, keys, False))


def _never_all(draw: CallSampler, keys: int, masked: bool) -> list[bool]:
    """Values that leave a key in every row, since a row with none has no right answer."""
    if keys < 3:
        return [not masked, masked][:keys] or [not masked]
    return [each for _ in range(7) for each in (not masked, draw.chance(), draw.chance())]


@generates("multihead_attention", weight=3)
def fast_path(_: str, draw: CallSampler) -> Call:
    batch, length, heads = draw.size(1), draw.size(1), draw.one(1, 2, 2, 4)
    width = heads * draw.one(1, 2, 3, 4, 8, 16)
    draw.fits(batch * heads * length * length)
    small = (-(width**-0.5), width**-0.5)
    padding = draw.tensor(batch, length, dtype="bool", items=_never_all(draw, length, True))
    return draw.program(
        _FAST_PATH,
        x=draw.tensor(batch, length, width, grad=False),
        in_weight=draw.tensor(3 * width, width, within=small, grad=False),
        in_bias=draw.tensor(3 * width, within=small, grad=False),
        out_weight=draw.tensor(width, width, within=small, grad=False),
        out_bias=draw.tensor(width, within=small, grad=False),
        padding=draw.maybe(padding),
        heads=heads,
        need_weights=draw.chance(),
    )
