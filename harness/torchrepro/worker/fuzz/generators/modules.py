"""Small stacks of torch's own modules. Their parameters and buffers are the call's tensors."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn

from torchrepro.shared.calls.description import Call, Layout
from torchrepro.worker.fuzz.generators import chains
from torchrepro.worker.fuzz.sampler import CallSampler, generates

_TRANSFORMER = "{c}, 2, 16, 0.0, F.gelu, batch_first=True, norm_first={flag}"
# Each keeps the number of axes and of channels, so that any can be left out in shrinking.
_OF_TOKENS = (
    f"TransformerEncoderLayer({_TRANSFORMER})",
    f"TransformerDecoderLayer({_TRANSFORMER})",
    "MultiheadAttention({c}, 2, add_zero_attn={flag}, batch_first=True)",
    "Linear({c}, {c}, {flag})",
    "Bilinear({c}, {c}, {c})",
    "LayerNorm({c})",
    "RMSNorm({c}, 1e-5)",
    "Softplus({step})",
)
_OF_IMAGES = (
    "Conv2d({c}, {c}, 3, {step}, 1, groups={step}, padding_mode={padding!r})",
    "ConvTranspose2d({c}, {c}, 3, {step}, 1, bias={flag})",
    "BatchNorm2d({c})",
    "InstanceNorm2d({c}, affine={flag}, track_running_stats=True)",
    "GroupNorm(2, {c})",
    "PReLU({c})",
    "MaxPool2d(3, {step}, 1, ceil_mode={flag})",
    "Upsample(scale_factor=1.5, mode='bilinear', align_corners={flag})",
)
_INPUTS = {"TransformerDecoderLayer": "v, x", "Bilinear": "v, x", "MultiheadAttention": "v, x, x"}


@generates(chains.MODULES, weight=3)
def modules(name: str, draw: CallSampler) -> Call:
    channels, draw.dtype = draw.one(4, 8, 18), draw.one("float32", "float32", "float64")
    layers, sizes = draw.one((_OF_TOKENS, (7, channels)), (_OF_IMAGES, (channels, 9, 8)))
    tensors = {"x": draw.tensor(draw.one(2, 3), *sizes)}
    made, statements = [], []
    for at, layer in enumerate(draw.rng.sample(layers, draw.one(2, 3))):
        kind, padding = layer.partition("(")[0], draw.one("zeros", "replicate", "circular")
        draw.require(hasattr(nn, kind))
        code = layer.format(c=channels, flag=draw.chance(), step=draw.one(1, 2), padding=padding)
        code = f"nn.{code}.train({draw.chance(0.7)})"
        state = eval(code, {"nn": nn, "F": nn.functional}).state_dict(keep_vars=True)
        names = {key: f"{key.replace('.', '_')}_{at}" for key in state}
        tensors.update({names[key]: _like(each, draw) for key, each in state.items()})
        given = ", ".join(f"{key!r}: {each}" for key, each in names.items())
        inputs, first = _INPUTS.get(kind, "v"), "[0]" if kind == "MultiheadAttention" else ""
        made.append(f"{kind} = {code}\n")
        statements.append(f"v = torch.func.functional_call({kind}, {{{given}}}, ({inputs})){first}")
    source = chains.source(f"{name}({', '.join(tensors)})", statements, "return v * 2")
    return replace(draw.program(source, **tensors), source="".join([*made, "\n\n", source]))


def _like(state: torch.Tensor, draw: CallSampler) -> Layout:
    """Vectors are positive, as some are variances. Weights keep their input's scale."""
    if not state.is_floating_point():
        return draw.indices(*state.shape, below=2)
    bound = round(state.shape[1:].numel() ** -0.5, 2)
    within = (-bound, bound) if state.dim() > 1 else (0.5, 1.5)
    return draw.tensor(*state.shape, within=within, grad=state.requires_grad)
