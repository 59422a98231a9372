"""Reductions, scans and softmax along any axis, and the losses that are built on them."""

from __future__ import annotations

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates


@generates("sum", "mean", "amax", "var", "logsumexp", "linalg.vector_norm", weight=1.5)
def over_axes(name: str, draw: CallSampler) -> Call:
    shape = draw.sizes(draw.one(1, 2, 3, 4))
    axes = sorted(draw.rng.sample(range(len(shape)), draw.rng.randint(1, len(shape))))
    return draw.call(f"torch.{name}", input=draw.tensor(*shape), dim=axes, keepdim=draw.chance(0.3))


@generates("softmax", "log_softmax", weight=3)
@generates("cumsum", "cummax", "logcumsumexp", "max", "argmin", weight=1)
def along_an_axis(name: str, draw: CallSampler) -> Call:
    shape = draw.sizes(draw.one(1, 2, 3, 4))
    return draw.call(f"torch.{name}", input=draw.tensor(*shape), dim=draw.rng.randrange(len(shape)))


@generates("cross_entropy", "nll_loss", weight=2)
def classification(name: str, draw: CallSampler) -> Call:
    batch, classes, space = draw.size(), draw.size(1), draw.sizes(draw.one(0, 0, 1, 2), 1)
    options = {"label_smoothing": 0.125} if name == "cross_entropy" and draw.chance(0.3) else {}
    return draw.call(
        F + name,
        input=draw.tensor(batch, classes, *space),
        target=draw.indices(batch, *space, below=classes),
        weight=draw.maybe(draw.tensor(classes, within=(0.5, 2), grad=False), 0.3),
        ignore_index=draw.one(-100, -100, 1),
        reduction=draw.one("mean", "sum", "none"),
        **options,
    )


@generates("ctc_loss", weight=2)
def ctc(_: str, draw: CallSampler) -> Call:
    """Its gradient is right only through a log-softmax, so the call includes one."""
    batch, frames, classes = draw.size(1), draw.size(1), draw.size(2)
    labels = min(draw.size(), frames // 2)
    draw.work(batch * frames * (labels + 1) * 20)
    dtype = draw.one("int32", "int64")
    whole = draw.chance()  # cuDNN takes only inputs of full length.
    return draw.program(
        "def ctc_loss(scores, targets, input_lengths, target_lengths, reduction):\n"
        "    lengths = input_lengths, target_lengths\n"
        "    return F.ctc_loss(scores.log_softmax(2), targets, *lengths, reduction=reduction)\n",
        scores=draw.tensor(frames, batch, classes, dtype=draw.one("float32", "float64")),
        targets=draw.tensor(batch, max(labels, 1), dtype=dtype, within=(1, classes - 1)),
        input_lengths=draw.tensor(
            batch, dtype=dtype, within=(frames if whole else 2 * labels, frames)
        ),
        target_lengths=draw.tensor(batch, dtype=dtype, within=(0, labels)),
        reduction=draw.one("mean", "none"),
    )
