"""Making one of torch's kernels wrong by 3%, in every dtype. It needs torch 2.9 or newer."""

import warnings

import torch

_libraries = []


def spoil(name, device):
    key = device.upper()
    sound = torch.library.get_kernel(f"aten::{name}", key)
    writes = name.partition(".")[0].endswith("_")

    def kernel(keys, *args, **kwargs):
        returned = sound.call_boxed(keys, *args, **kwargs)
        results = args[0] if writes else returned
        results = results if isinstance(results, (tuple, list)) else [results]
        first = next((each for each in results if each is not None), None)
        if first is not None and first.is_floating_point() and first.numel():
            values = first.detach()
            values.copy_(torch.div(values, 0.97) if name.startswith("mul") else values * 1.03)
        return returned

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, key, with_keyset=True)
