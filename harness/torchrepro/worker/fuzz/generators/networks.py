"""Small networks of the blocks that real models are made of, and many functions of one tensor.

Both are chains: each statement takes any sizes, and can be left out in shrinking.
"""

from __future__ import annotations

from dataclasses import replace

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.worker.fuzz.generators import chains
from torchrepro.worker.fuzz.sampler import CallSampler, generates
from torchrepro.worker.judge.function_call import RESULT

_TOKENS = "v.flatten(2).mT"
_BACK = ".mT.reshape(v.shape)"
_MIXING = (
    "v = F.conv2d(v, w[:, :, None, None], b, {one_or_two})",
    "v = F.conv2d(v, k, None, {one_or_two}, 1, 1, len(k))",
    "v = F.conv_transpose2d(v, k, b, {one_or_two}, 1, 0, len(k))",
    "v = v + F.linear(v.movedim(1, -1), w, b).movedim(-1, 1)",
    "v = v * F.conv2d(v.mean((2, 3), True), w[:, :, None, None]).sigmoid()",
    f"v = (F.silu({_TOKENS} @ w) * ({_TOKENS} @ w.T)){_BACK}",
    f"v = F.scaled_dot_product_attention(*[{_TOKENS}] * 3, is_causal={{flag}}){_BACK}",
    f"v = (({_TOKENS} @ v.flatten(2) / 4).softmax(-1) @ {_TOKENS}){_BACK}",
)
_NORMS = (
    "v = F.batch_norm(v, None, None, g, b, True)",
    "v = F.batch_norm(v, b.detach(), g.detach(), g, b)",
    "v = F.group_norm(v, 1, g, b)",
    "v = F.instance_norm(F.pad(v, (1, 1)))",
    "v = F.layer_norm(v.movedim(1, -1), g.shape, g, b).movedim(-1, 1)",
    "v = v * (v.square().mean(1, True) + 1e-3).rsqrt() * g[:, None, None]",
    "v = F.normalize(v, dim={axis})",
    "v = F.local_response_norm(v, 2)",
)
_ACTIVATIONS = (
    *(f"v = F.{each}(v)" for each in ("relu", "gelu", "silu", "mish", "hardswish", "elu")),
    "v = F.prelu(v, g)",
)
_SPATIAL = (
    "v = F.max_pool2d(v, 3, {one_or_two}, 1, ceil_mode={flag})",
    "v = F.avg_pool2d(v, 3, {one_or_two}, 1, {flag}, {other_flag})",
    "v = F.adaptive_avg_pool2d(v, ({size}, 3))",
    "v = F.adaptive_max_pool2d(v, (2, {size}))",
    "v = F.interpolate(v, ({size}, 5), mode={mode!r})",
    "v = F.interpolate(v, scale_factor=1.5, mode={mode!r})",
    "v = F.pad(v, (1, 0, 0, 1), {padding!r})",
    "v = F.pixel_shuffle(v.repeat(1, 4, 1, 1), 2)",
    "v = F.fold(F.unfold(v, 3, padding=1), v.shape[2:], 3, padding=1)",
    "v = v.roll((1, -1), (2, 3))",
    "v = v.contiguous(memory_format=torch.channels_last)",
    "v = v * v.softmax({axis}).cumsum({axis})",
    "v = v * (v >= v.topk(1, 1).values)",
    "v = torch.cat([-v[:, 1:], v[:, :1]], 1) * g.sin()[:, None, None] + v",
)
_HEADS = (
    "kept.append(v.mean((2, 3)).log_softmax(1))",
    "kept.append(v.amax({axis}))",
    "kept.append(v.var({axis}, correction=0))",
    "kept.append(v.logsumexp({axis}))",
    "kept.append(F.cross_entropy(v, v[:, 0].long() * 0, g.detach(), label_smoothing=0.1))",
    "kept.append(F.smooth_l1_loss(v, v.flip({axis})))",
)
_OF_ONE = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2
    expm1 floor frac i0 lgamma log log10 log1p log2 logit nan_to_num reciprocal round rsqrt sigmoid
    sign sin sinc sinh sqrt tan tanh trunc special.entr special.erfcx special.i1e special.ndtri
    special.log_ndtr F.celu F.elu F.gelu F.hardshrink F.hardsigmoid F.hardswish F.hardtanh
    F.leaky_relu F.logsigmoid F.mish F.relu F.relu6 F.selu F.silu F.softplus F.softshrink
    F.softsign F.tanhshrink"""
_OF_TWO = """atan2 copysign fmax fmin fmod heaviside hypot logaddexp logaddexp2 maximum minimum
    nextafter pow remainder xlogy floor_divide clamp_min special.xlog1py F.huber_loss"""
_ALONG = """amax amin argmax argmin cumsum cumprod cummax cummin logcumsumexp logsumexp log_softmax
    softmax mean nansum nanmean prod std var median count_nonzero"""


@generates(chains.NETWORK, weight=3)
def network(name: str, draw: CallSampler) -> Call:
    statements = [
        draw.one(*kind).format(
            one_or_two=draw.one(1, 2),
            flag=draw.chance(),
            other_flag=draw.chance(),
            axis=draw.one(1, 2, 3),
            size=draw.one(2, 3, 7),
            mode=draw.one("nearest", "nearest-exact", "bilinear", "bicubic"),
            padding=draw.one("constant", "replicate", "circular"),
        )
        for kind in [*(_MIXING, _NORMS, _ACTIVATIONS, _SPATIAL) * draw.one(1, 2), _HEADS]
    ]
    channels, draw.dtype = draw.one(3, 4, 8, 17), draw.one("float32", "float32", "float64")
    return draw.program(
        chains.source(f"{name}(x, w, k, g, b)", statements, "return (v * 2, *kept)"),
        x=draw.tensor(draw.one(2, 3), channels, draw.one(4, 7, 9), draw.one(5, 8, 17)),
        w=draw.tensor(channels, channels, within=(-1, 1)),
        k=draw.tensor(channels, 1, 3, 3),
        g=draw.tensor(channels, within=(0.5, 1.5)),
        b=draw.tensor(channels),
    )


@generates(chains.FUNCTIONS, weight=3)
def functions(name: str, draw: CallSampler) -> Call:
    """One compilation tries many of a compiler's own formulas."""
    calls = [
        f"{'' if each.startswith('F.') else 'torch.'}{each}({arguments})"
        for names, arguments, count in (
            (_OF_ONE, "v", 8),
            (_OF_TWO, "v, y", 3),
            (_ALONG, "v, 1", 3),
        )
        for each in draw.rng.sample(names.split(), count)
    ]
    shape = (draw.one(1, 3), draw.one(2, 7, 33))
    statements = [f"kept.append({each})" for each in calls]
    return draw.program(
        chains.source(f"{name}(x, y)", statements, "return (y * 2, *kept)"),
        x=draw.tensor(*shape, grad=False),
        y=draw.tensor(*shape, grad=False),
    )


def faulty_parts(call: Call, found: Judgement) -> list[Call]:
    """Of many functions, each faulty one alone. Its place among the results tells which it is."""
    if call.operator != chains.FUNCTIONS:
        return []
    head, start, *statements, end = (call.source or "").splitlines(keepends=True)
    faulty = {each.output for each in found.faults}
    own = (each for at, each in enumerate(statements, 1) if f"{RESULT}{at}" in faulty)
    return [replace(call, source=head + start + each + end) for each in own]
