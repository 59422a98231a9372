"""https://github.com/pytorch/pytorch/issues/196708

A jagged narrow of two rows keeps elements that lie between the selected spans.
"""

import sys

import torch

torch.manual_seed(0)
tokens = torch.randn(2, 6, 4)
starts, lengths = torch.tensor([0, 2]), torch.tensor([6, 3])
spans = torch.nested.narrow(tokens, 1, starts, lengths, layout=torch.jagged)
pooled = torch.stack([span.mean(0) for span in spans.unbind()])

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(pooled, torch.stack([tokens[0].mean(0), tokens[1, 2:5].mean(0)]))
        else "FAULT"
    )
else:
    print(pooled.tolist())
