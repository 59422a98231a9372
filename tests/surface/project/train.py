import sys

import torch

torch.nn.Conv2d(2, 2, 1)(torch.ones(1, 2, 4, 4)).sum().backward()
print("arguments:", *sys.argv[1:])
sys.exit(7)
