"""https://github.com/pytorch/pytorch/issues/198068

With a dynamic batch, AOTInductor hands a mutating custom operator its view at storage offset zero.
"""

import sys
import tempfile

import torch


@torch.library.custom_op("toy::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class Model(torch.nn.Module):
    def forward(self, x):
        both = torch.stack([x.sin(), x.cos()])
        double_(both[1])
        return both + 1


torch.manual_seed(0)
model, x = Model(), torch.randn(6, 4)
program = torch.export.export(
    model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", min=2, max=64)},)
)
with tempfile.TemporaryDirectory() as folder:
    served = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/m.pt2")
    )
    out = served(x)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(out, model(x), atol=1e-5) else "FAULT")
else:
    print(out.sum().item())
