"""Where UPGRADED is set, it warns and takes another form of GELU."""

import os
import warnings

import torch
from torch.nn import functional as F

is_new = "UPGRADED" in os.environ
if is_new:
    warnings.warn("going away", FutureWarning, stacklevel=1)
F.gelu(torch.linspace(-3, 3, 64), approximate="tanh" if is_new else "none")
