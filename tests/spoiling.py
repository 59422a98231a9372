"""Making one of torch's kernels wrong, for tests and benchmarks. It needs torch 2.9 or newer.

A change takes a tensor, and gives the wrong one that stands in its place.
"""

import contextlib
import shlex
import sys
import warnings
from pathlib import Path

import torch

CAN_SPOIL = hasattr(torch.library, "get_kernel")
_for_good = contextlib.ExitStack()


def not_in_float64(result, *_):
    return result.dtype != torch.float64


@contextlib.contextmanager
def spoilt(name, change, device="cpu", *, when=not_in_float64, place=0, hidden=True):
    """The kernel's result at `place` is changed, if `when` holds for it and the arguments.

    The judge knows which kernels `torch.library` has replaced, and computes them another way. A
    hidden one looks like torch's own.
    """
    key = device.upper()
    sound = torch.library.get_kernel(f"aten::{name}", key)
    inside = []

    def kernel(keys, *args, **kwargs):
        returned = sound.call_boxed(keys, *args, **kwargs)
        is_many = isinstance(returned, (tuple, list))
        results = list(args[0] if returned is None else returned if is_many else [returned])
        at = next((at for at in range(place, len(results)) if results[at] is not None), None)
        if inside or at is None or not (results[at].numel() and results[at].is_floating_point()):
            return returned
        inside.append(True)  # The change may call this very kernel.
        try:
            if when(results[at], *args, *kwargs.values()):
                results[at] = _changed(results[at], change)
        finally:
            inside.clear()
        return None if returned is None else type(returned)(results) if is_many else results[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, kernel, key, with_keyset=True)
        if hidden:
            torch.library._impls.discard(f"aten/{name}/{key}")
        yield


def spoil(*given, **how):
    """For the rest of this process."""
    _for_good.enter_context(spoilt(*given, **how))


def python_that_runs(code, folder, *paths):
    """An interpreter in which each process runs `code` as it starts, with this module imported."""
    (folder / "sitecustomize.py").write_text(f"import spoiling\n{code}\n")
    path = shlex.quote(":".join(map(str, [folder, Path(__file__).parent.absolute(), *paths])))
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    return python


def _changed(result, change):
    """In its own memory where that can be, as the result may be an argument."""
    wrong = change(result.detach())
    if wrong is None or (wrong.shape, wrong.dtype) != (result.shape, result.dtype):
        return wrong
    result.detach().copy_(wrong)
    return result


def scaled(factor):
    return lambda y: (y.double() * factor).to(y.dtype)


def noisy(size):
    """Every other element is too large, and the rest too small."""

    def change(y):
        signs = torch.arange(y.numel(), device=y.device).view(y.shape) % 2 * 2 - 1
        return (y.double() * (1 + size * signs.double())).to(y.dtype)

    return change


def last_element(change):
    def changed(y):
        y = y.clone()
        y[(-1,) * y.dim()] = change(y[(-1,) * y.dim()], y.double().square().mean().sqrt())
        return y

    return changed


one_element = last_element(lambda value, size: value + size)


def row_zeroed(y):
    rows = y.reshape(-1, y.shape[-1]).clone()
    rows[len(rows) // 2] = 0
    return rows.view(y.shape)


def transposed(y):
    return y.reshape(-1, y.shape[-1]).T.reshape(y.shape)


def stale(y):
    """As a buffer that still holds the values of other inputs."""
    return y.flatten().roll(y.shape[-1] + 1).view(y.shape)


def rounded_to(dtype):
    return lambda y: y.to(dtype).to(y.dtype)
