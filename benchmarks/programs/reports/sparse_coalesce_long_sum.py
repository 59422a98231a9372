"""https://github.com/pytorch/pytorch/issues/84471

coalesce sums duplicates one by one in float32, so a cell with very many entries ends far below
their sum.
"""

import sys

import torch

torch.manual_seed(0)
events = 20_000_000
cells = torch.zeros(1, events, dtype=torch.long)
cells[0, :100] = 1
counts = torch.sparse_coo_tensor(cells, torch.ones(events), (4,)).coalesce()

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(counts.values(), torch.tensor([events - 100.0, 100.0]), rtol=1e-3)
        else "FAULT"
    )
else:
    print(counts.values().tolist())
