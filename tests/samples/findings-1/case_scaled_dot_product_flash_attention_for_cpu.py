"""Found by torchrepro check in faulty.py, on torch 2.14.1+cu130."""

import os

import torch

from torchrepro import Make, Step, case


def tensors(result):
    """The tensors of a result, whether it is one or many."""
    items = result if isinstance(result, (tuple, list)) else [result]
    return [torch.as_tensor(each) for each in items if each is not None]


def saved(name, shape):
    """One of the failing call's own tensors, cut to `shape`. No pickled code is run."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), 'case_scaled_dot_product_flash_attention_for_cpu.tensors.pt')
    return torch.load(path, weights_only=True)[name][tuple(map(slice, shape))].contiguous()


@case(devices="cpu")
def scaled_dot_product_flash_attention_for_cpu(make: Make) -> Step:
    """_scaled_dot_product_flash_attention_for_cpu loses a NaN. Trigger: the program's own
    values."""
    # It was seen in mode cpu-onednn.
    query = make.tensor(saved("query", (1, 1, 4, 8)))
    key = make.tensor(saved("key", (1, 1, 4, 8)))

    def step():
        y = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(query, key, key)
        y = tensors([y[at] for at in (0,)])
        return {**{f"y{at}": each for at, each in enumerate(y)}}

    return step
