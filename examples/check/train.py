"""A small style-transfer model. On a CPU its gradients are wrong: torchrepro check -- train.py"""

import torch
from torch import nn


class Stylise(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Conv2d(3, 16, 3, padding=1)
        self.norm = nn.InstanceNorm2d(16)
        self.decode = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, image):
        features = self.norm(self.encode(image))
        return self.decode(features)


model = Stylise().to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20):
    image = torch.rand(1, 3, 64, 64)
    loss = (model(image) - image).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
