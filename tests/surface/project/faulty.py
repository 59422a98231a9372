"""It meets the bundled fault `sdpa_nan_query`, which needs the program's own values."""

import torch
from torch.nn import functional as F

torch.manual_seed(0)
query, key = torch.randn(1, 1, 4, 8), torch.randn(1, 1, 4, 8)
query[0, 0, 1, 2] = torch.nan
print("attending")
F.scaled_dot_product_attention(query, key, key)
