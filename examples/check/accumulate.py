"""A tagger whose batch may be cut into micro-batches: python accumulate.py [PARTS]"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

parts = int(sys.argv[1]) if sys.argv[1:] else 1
model = nn.Sequential(nn.Embedding(100, 32), nn.GELU(), nn.Linear(32, 10))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(1000):
    words = torch.randint(100, (16, 24))
    is_padding = torch.arange(24) >= torch.randint(4, 25, (16, 1))
    tags = (words % 10).masked_fill(is_padding, -100)
    for x, y in zip(words.chunk(parts), tags.chunk(parts), strict=True):
        loss = F.cross_entropy(model(x).transpose(1, 2), y) / parts
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
