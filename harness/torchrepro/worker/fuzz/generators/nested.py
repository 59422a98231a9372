"""Calls on nested tensors, held against the same call on each sample as a batch of one."""

from __future__ import annotations

from dataclasses import replace

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, generates

_STRIDED = "torch.nested.as_nested_tensor(samples)"
_BATCHES = (
    _STRIDED,
    *["torch.nested.as_nested_tensor(samples, layout=torch.jagged)"] * 2,
    "torch.nested.narrow(padded.contiguous(), 1, 0, padded.new_tensor(lengths).long(), "
    "layout=torch.jagged)",
)
_HEADS = "x.unflatten(-1, (1, -1)).transpose(1, 2)"
_REDUCTIONS = ("sum", "mean", "amax", "prod", "argmin")
_CALLS = {
    "gelu": "F.gelu(x)",
    "mul": "x * x",
    "add": "x + w[0]",
    "where": "torch.where(x > 0, x, w[0])",
    "masked_fill": "x.masked_fill(x > 0, 2)",
    "linear": "F.linear(x, w, w[0])",
    "matmul": "x.transpose(1, 2) @ x",
    "layer_norm": "F.layer_norm(x, w[0].shape, w[0], w[-1])",
    "softmax": "x.softmax({axis})",
    **{f"{each}_along": f"x.{each}({{axis}}, keepdim={{flag}})" for each in _REDUCTIONS},
    "chunk": "x.chunk(2, -1)[-1]",
    "cat": "torch.cat([x, x.sin()], {axis})",
    "contiguous": "x.transpose(1, 2).contiguous()",
    "attention": f"F.scaled_dot_product_attention(*[{_HEADS}] * 3, is_causal={{flag}})",
}
_PROGRAM = """\
def {name}(padded, w):
    lengths = [padded.size(1) - 2 * at % padded.size(1) for at in range(len(padded))]
    samples = [row[:length] for row, length in zip(padded, lengths)]
    {results}
    return torch.cat([each.reshape(-1) for each in results])
"""


@generates("nested", weight=8)
def nested(_: str, draw: CallSampler) -> Call:
    name, text = draw.one(*_CALLS.items())
    batch, flag, width = draw.one(*_BATCHES), draw.chance(), draw.size(1)
    # torch does not support these two, and says so by an assertion and by an error of CUDA's.
    draw.require(not (name == "chunk" and batch == _STRIDED))
    draw.require(not (name == "attention" and flag and draw.device == "cpu"))
    made = text.format(axis=draw.one(1, -1), flag=flag)
    together = f"x = {batch}\n    results = ({made}).unbind()"
    alone = f"results = [{made} for x in (each[None] for each in samples)]"
    call = draw.program(
        _PROGRAM.format(
            name=f"{'nested' if batch == _STRIDED else 'jagged'}_{name}", results=together
        ),
        padded=draw.tensor(draw.one(1, 2, 3, 5), draw.one(1, 2, 7, 33), width),
        w=draw.tensor(width, width),
    )
    return replace(call, reference=_PROGRAM.format(name="one_by_one", results=alone))
