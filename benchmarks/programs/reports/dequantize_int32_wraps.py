"""https://github.com/pytorch/pytorch/issues/153358

Dequantizing qint32 with the lowest zero point wraps around in 32 bits.
"""

import sys

import torch

activations = torch.tensor([0.0, 0.0048, 0.0226, 0.04])
stored = torch.quantize_per_tensor(activations, 1e-11, -(2**31), torch.qint32)
restored = stored.dequantize()

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(
            restored,
            ((stored.int_repr().double() - stored.q_zero_point()) * stored.q_scale()).float(),
            atol=1e-5,
        )
        else "FAULT"
    )
else:
    print(restored.tolist())
