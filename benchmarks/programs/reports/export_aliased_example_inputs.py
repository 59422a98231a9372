"""https://github.com/pytorch/pytorch/issues/139805

Exporting with one tensor as the example for two inputs makes the program read only one of them.
"""

import sys

import torch


class Match(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(4, 4)

    def forward(self, query, item):
        return (self.project(query) * item).sum(-1)


torch.manual_seed(0)
model, example = Match().eval(), torch.randn(3, 4)
served = torch.export.export(model, (example, example), strict=True).module()
queries, items = torch.randn(3, 4), torch.randn(3, 4)
scores = served(queries, items)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(scores, model(queries, items), atol=1e-5) else "FAULT")
else:
    print(scores.tolist())
