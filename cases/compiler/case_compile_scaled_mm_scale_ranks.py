from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/175206",
    family="compiler",
    compiled=True,
    symptom="LoweringException: AssertionError",
    differs="The matrices are small, and hold whole numbers that float8 keeps exactly.",
    workaround="Give both scales the same number of axes.",
    devices="cuda",
    min_torch="2.5",
    variants={"reported": {}, "both_0d": {"left_shape": ()}},
)
def compile_scaled_mm_scale_ranks(make: Make, *, left_shape: tuple[int, ...] = (1,)) -> Step:
    """A compiled float8 matrix product with one scale of shape (1,) and one of shape ()."""
    left, right = (make.randint(-2, 3, (rows, 128), dtype=torch.float32) for rows in (64, 32))
    scales = make.tensor(torch.full(left_shape, 0.5)), make.tensor(4.0)
    if make.is_reference:
        return lambda: {"y": (left * scales[0]) @ (right * scales[1]).T}
    if left.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        make.skip("float8 products need a GPU of compute capability 8.9 or later")
    left, right = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
    run = make.compile(lambda a, b: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32))

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(left, right)}

    return step
