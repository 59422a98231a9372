from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/190449",
    family="linear",
    symptom="y off by",
    differs="The factors hold -1, 0 and 1, so that float8 holds every result exactly.",
    workaround="Multiply scale_a by the result's scale, and leave scale_result out.",
    devices="cuda",
    min_torch="2.5",
    variants={"reported": {}, "unit_scale": {"scale": 1.0}},
)
def scaled_mm_result_scale(make: Make, *, size: int = 32, scale: float = 0.5) -> Step:
    """_scaled_mm with a float8 output, which must be multiplied by scale_result."""
    if make.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        make.skip("float8 products need compute capability 8.9")
    left, right = (make.randint(-1, 2, (size, 16), dtype=torch.float32) for _ in range(2))
    one, result_scale = make.tensor(1.0), make.tensor(scale)
    float8 = torch.float8_e4m3fn

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": left @ right.T * scale}
        y = torch._scaled_mm(
            left.to(float8),
            right.to(float8).T,
            one,
            one,
            scale_result=result_scale,
            out_dtype=float8,
        )
        return {"y": y.float()}

    return step
