"""The user's line that made a call, and the layer of the model that it belongs to."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

import torchrepro
from torchrepro.calls import Site

_FRAMEWORK = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(torchrepro.__file__) + os.sep,
    "<frozen ",
)


def caller() -> FrameType:
    """The innermost frame outside torch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_FRAMEWORK):
        frame = frame.f_back
    return frame


def describe(frame: FrameType, *, with_layer: bool) -> Site:
    own = next((each for each in _outwards(frame) if not _is_library(each)), frame)
    via = None if own is frame else _line(own)
    return Site(_line(frame), via, _layer() if with_layer else None)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_library(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return name.startswith(_FRAMEWORK) or "site-packages" in name or "dist-packages" in name


def _line(frame: FrameType) -> str:
    name = frame.f_code.co_filename
    code = linecache.getline(name, frame.f_lineno).strip()[:160]
    return f"{os.path.basename(name)}:{frame.f_lineno}   {code}".rstrip()


def _layer() -> str | None:
    modules = [
        frame.f_locals.get("self")
        for frame in _outwards(sys._getframe(1))
        if frame.f_code.co_name == "_call_impl"
    ]
    if len(modules) < 2 or not isinstance(modules[-1], torch.nn.Module):
        return None
    names = (name for name, each in modules[-1].named_modules() if each is modules[0])
    return next((f"{type(modules[-1]).__name__}.{name}" for name in names), None)
