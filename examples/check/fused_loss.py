"""A classifier that bounds its logits, and uses Liger's cross entropy."""

import torch
from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
head, cross_entropy = torch.nn.Linear(32, 100, device=device), LigerCrossEntropyLoss()
optimizer = torch.optim.AdamW(head.parameters())
for _ in range(3):
    features, labels = torch.randn(16, 32, device=device), torch.randint(100, (16,), device=device)
    loss = cross_entropy(head(features).tanh(), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
