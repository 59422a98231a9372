from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/174695",
    family="compiler",
    symptom="the copies were read before they arrived",
    differs="One event follows all the copies, and a pause on the stream stands for earlier work.",
    workaround="Copy with non_blocking=False, or wait outside the compiled function.",
    variants={"reported": {}, "blocking": {"non_blocking": False}},
    devices="cuda",
    reference=None,
    min_torch="2.5",
    compiled=True,
)
def compile_host_copy_event(make: Make, *, non_blocking: bool = True) -> Step:
    """Compiled code copies to the host without blocking, waits for an event, and reads them."""
    x = make.randn(2, 1024)

    @make.compile
    def gather(parts: list[torch.Tensor]) -> torch.Tensor:
        copies = [each.to("cpu", non_blocking=non_blocking) for each in parts]
        arrived = torch.Event()
        arrived.record()
        arrived.synchronize()
        return torch.cat(copies)

    def step() -> dict[str, torch.Tensor]:
        for _ in range(3):
            torch.cuda._sleep(50_000_000)
            y = gather(list(x.add_(1))).clone()
            assert torch.equal(y, x.cpu().flatten()), "the copies were read before they arrived"
        return {"y": y}

    return step
