from __future__ import annotations

from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/180848",
    family="compiler",
    symptom="y off by",
    differs="It is judged against float64, and not against eager.",
    workaround="Pool outside the compiled function.",
    variants={"reported": {}, "one_sample": {"batch": 1}},
    devices="cuda",
    min_torch="2.1",
    compiled=True,
)
def compile_adaptive_pool_sum(make: Make, *, batch: int = 4, channels: int = 33) -> Step:
    """A compiled adaptive_avg_pool2d of 33 channels, whose result is flattened and summed."""
    x = make.randn(batch, channels, 8, 8)
    total = make.compile(lambda x: F.adaptive_avg_pool2d(x, 7).flatten(1).sum(-1))
    return lambda: {"y": total(x)}
