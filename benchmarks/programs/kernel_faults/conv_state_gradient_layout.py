"""fla's causal conv whose output is transposed for the next layer: the initial state's gradient
misreads dy.
"""

import sys

import torch
import torch.nn.functional as F
from fla.modules.convolution import causal_conv1d

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
x, weight, state = (
    torch.randn(s, device=DEVICE, requires_grad=True) for s in ((2, 64, 128), (128, 4), (2, 128, 4))
)
mix = torch.nn.Conv1d(128, 16, 1, device=DEVICE)
y = causal_conv1d(x, weight, initial_state=state)[0]
mix(y.mT.contiguous()).square().sum().backward()
print("gradient norm", state.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    plain = (
        mix(F.conv1d(torch.cat([state[..., 1:], x.mT], -1), weight[:, None], groups=128))
        .square()
        .sum()
    )
    verdict(*zip((x.grad, state.grad), torch.autograd.grad(plain, (x, state)), strict=False))
