from __future__ import annotations

from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="pool",
    symptom="y off by",
    workaround="Clone the input with memory_format=torch.contiguous_format.",
    variants={"reported": {}, "two_channels": {"channels": 2}},
)
def adaptive_avg_pool_one_channel_view(make: Make, *, channels: int = 1) -> Step:
    """adaptive_avg_pool1d of a batch with one channel, which is a view of channel-first data."""
    # The other channels lie where the kernel reads, so it stays inside the memory.
    x = make.randn(4, 4, 8)[:channels].transpose(0, 1)
    return lambda: {"y": F.adaptive_avg_pool1d(x, 3)}
