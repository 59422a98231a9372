"""fla's causal conv on a chunk shorter than its state: the final state's gradient goes to the wrong
tokens.
"""

import sys

import torch
import torch.nn.functional as F
from fla.modules.convolution import causal_conv1d

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
x, weight, state = (
    torch.randn(s, device=DEVICE, requires_grad=True) for s in ((2, 2, 128), (128, 4), (2, 128, 4))
)
y, final = causal_conv1d(x, weight, initial_state=state, output_final_state=True)
(y.square().sum() + final.square().sum()).backward()
print("gradient norm", x.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    whole = torch.cat([state, x.mT], -1)
    plain = (
        F.conv1d(whole[..., 1:], weight[:, None], groups=128).square().sum()
        + whole[..., -4:].square().sum()
    )
    verdict(*zip((x.grad, state.grad), torch.autograd.grad(plain, (x, state)), strict=False))
