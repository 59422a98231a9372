"""The formulas that custom kernels most often fuse, in each form that fits a call's arguments."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.nn import functional as F

Tensor = torch.Tensor


class Gentler(Enum):
    """A change of the inputs under which a common mistake vanishes, and no common variant does."""

    CENTRED = auto()
    """Each row has a mean of zero."""
    CROPPED = auto()
    """The width is a power of two, so no lane is padding."""
    SAME_ROWS = auto()
    ONE_ROW = auto()
    NONE_IGNORED = auto()
    SMALL = auto()
    """It is tried only where the kernel has overflowed."""


@dataclass(frozen=True)
class Formula:
    name: str
    function: Callable[..., Any]
    """It takes all of the call's tensors, in their order."""
    gentler: tuple[Gentler, ...] = (Gentler.CROPPED, Gentler.SMALL)
    work: int = 0
    """The elements that it holds at once, if they are more than its arguments have."""


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": F.silu,
    "GELU": F.gelu,
    "tanh GELU": functools.partial(F.gelu, approximate="tanh"),
    "ReLU": F.relu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


def fitting(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Iterator[Formula]:
    """`numbers` are the call's other arguments, of which any may be an epsilon or a scale."""
    floats = list(dict.fromkeys(each for each in numbers if type(each) is float))
    if not (tensors and tensors[0].dim() and tensors[0].is_floating_point()):
        return
    if all(each.is_floating_point() for each in tensors):
        yield from _activations(tensors)
        yield from _norms(tensors, [each for each in floats if 0 < each <= 1e-2] or [1e-5, 1e-6])
        yield from _rotations(tensors, numbers)
        yield from _divergences(tensors)
        yield from _attentions(tensors, floats)
    else:
        yield from _losses(tensors, [each for each in numbers if type(each) is int], floats)


def _activations(tensors: Sequence[Tensor]) -> Iterator[Formula]:
    x, *rest = tensors
    # Above zero ReLU changes nothing, and so would fit a kernel that is no activation.
    for name, act in _ACTIVATIONS.items() if any((e < 0).any() for e in tensors) else ():
        if not rest:
            yield Formula(name, act)
            yield Formula(f"gated {name}", lambda x, f=act: _gated(f, *x.chunk(2, -1)))
        elif [each.shape for each in rest] == [x.shape]:
            yield Formula(f"gated {name}", functools.partial(_gated, act))
            yield Formula(f"gated {name}", lambda a, b, f=act: _gated(f, b, a))
    if not rest:
        yield Formula("softmax", lambda x: x.softmax(-1))
        yield Formula("log softmax", lambda x: x.log_softmax(-1))
    elif len(rest) == 1 and x.dim() == rest[0].dim() == 2:
        work = len(x) * max(rest[0].shape)
        yield Formula("a matrix product", torch.matmul, (), work)
        yield Formula("a matrix product", F.linear, (), work)


def _gated(act: Callable[[Tensor], Tensor], gate: Tensor, value: Tensor) -> Tensor:
    return act(gate) * value


def _norms(tensors: Sequence[Tensor], epsilons: Sequence[float]) -> Iterator[Formula]:
    x, *rest = tensors
    if len(rest) > 2 or any(each.shape != x.shape[-1:] for each in rest):
        return
    gentler = (Gentler.CENTRED, Gentler.CROPPED, Gentler.SMALL)
    forms = ("RMS norm", "layer norm", "L2 norm")
    for name, eps, offset in itertools.product(forms, epsilons, (0, 1) if rest else (0,)):
        how = {"centres": name == forms[1], "sums": name == forms[2], "eps": eps, "offset": offset}
        yield Formula(name, functools.partial(_norm, how), gentler)


def _norm(how: dict[str, float], x: Tensor, weight: Any = None, bias: Any = None) -> Any:
    x = x - x.mean(-1, keepdim=True) if how["centres"] else x
    squares = x.square().sum(-1, keepdim=True) / (1 if how["sums"] else x.shape[-1])
    y = x * (squares + how["eps"]).rsqrt()
    y = y if weight is None else y * (weight + how["offset"])
    return y if bias is None else y + bias


def _rotations(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Iterator[Formula]:
    if len(tensors) not in (3, 4) or tensors[0].dim() != 4:
        return
    lists = [e for e in numbers if isinstance(e, (list, tuple)) and len(e) == len(tensors[-1])]
    for heads, is_interleaved in itertools.product((-3, -2), (False, True)):
        rotate = functools.partial(_rotated, heads=heads, is_interleaved=is_interleaved)
        if tensors[-1].dim() in (2, 3):
            yield Formula("rotary embedding", rotate, (Gentler.SAME_ROWS,))
        for sections in lists if tensors[-1].dim() == 4 else ():
            multimodal = functools.partial(_in_sections, rotate, sections)
            yield Formula("multimodal rotary embedding", multimodal, (Gentler.ONE_ROW,))


def _in_sections(rotate: Callable[..., Any], sections: Sequence[int], *tensors: Tensor) -> Any:
    """Time, height and width each turn their own section of a head."""
    parts = (each[..., : sum(sections)].split(list(sections), -1) for each in tensors[-2:])
    tables = (torch.cat([part[at] for at, part in enumerate(each)], -1) for each in parts)
    return rotate(*tensors[:-2], *tables)


def _rotated(*tensors: Tensor, heads: int, is_interleaved: bool) -> tuple[Tensor, ...]:
    *given, cos, sin = tensors
    cos, sin = (each[..., : given[0].shape[-1] // 2].unsqueeze(heads) for each in (cos, sin))

    def turned(x: Tensor) -> Tensor:
        a, b = (x[..., ::2], x[..., 1::2]) if is_interleaved else x.chunk(2, -1)
        pair = [a * cos - b * sin, b * cos + a * sin]
        return torch.stack(pair, -1).flatten(-2) if is_interleaved else torch.cat(pair, -1)

    return tuple(map(turned, given))


def _attentions(tensors: Sequence[Tensor], floats: Sequence[float]) -> Iterator[Formula]:
    if len(tensors) != 3 or any(each.dim() != 4 for each in tensors):
        return
    q, k, _ = tensors
    scales = [None, *(each for each in floats if each > 0)]
    for time, is_causal, scale in itertools.product((1, 2), (False, True), scales):
        attend = functools.partial(_attended, time=time, is_causal=is_causal, scale=scale)
        work = 2 * q.shape[:-1].numel() * k.shape[time]
        yield Formula("attention", attend, (Gentler.SMALL,), work)


def _attended(*tensors: Tensor, time: int, is_causal: bool, scale: float | None) -> Tensor:
    q, k, v = (each.transpose(time, 2) for each in tensors)
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.transpose(-1, -2) * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.masked_fill(is_later.triu(k.shape[2] - q.shape[2] + 1), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(time, 2)


def _losses(
    tensors: Sequence[Tensor], whole: Sequence[int], floats: Sequence[float]
) -> Iterator[Formula]:
    x, *rest = (each for each in tensors if each.is_floating_point())
    targets = [each for each in tensors if not each.is_floating_point()]
    if len(targets) != 1 or targets[0].shape != x.shape[:-1] or len(rest) > 2:
        return
    if rest and (rest[0].dim() != 2 or rest[0].shape[1] != x.shape[-1]):
        return
    classes, target = len(rest[0]) if rest else x.shape[-1], targets[0]
    smoothings = [0.0, *(each for each in floats if 0 < each < 1)]
    for ignored in dict.fromkeys([-100, *whole]):
        if not ((target == ignored) | ((target >= 0) & (target < classes))).all():
            continue  # On a GPU an index out of range would end the program.
        for reduction, smoothing in itertools.product(("none", "mean", "sum"), smoothings):
            how = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
            gentler = (Gentler.NONE_IGNORED, Gentler.SMALL)
            loss = functools.partial(_cross_entropy, **how)
            yield Formula("cross entropy", loss, gentler, 2 * target.numel() * classes)


def _cross_entropy(*tensors: Tensor, **how: Any) -> Tensor:
    x, *rest = (each for each in tensors if each.is_floating_point())
    (target,) = (each.long() for each in tensors if not each.is_floating_point())
    logits = F.linear(x, *rest) if rest else x
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits, target.flatten(), **how)
    return loss.view(target.shape) if loss.dim() else loss


_DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "KL divergence": lambda x, target: torch.xlogy(target, target) - target * x,
    "KL divergence of logarithms": lambda x, target: target.exp() * (target - x),
    "total variation distance": lambda x, target: (x - target).abs() / 2,
}


def _divergences(tensors: Sequence[Tensor]) -> Iterator[Formula]:
    x, *rest = tensors
    if [each.shape for each in rest] != [x.shape] or x.dim() != 2:
        return
    for (name, terms), kept in itertools.product(_DIVERGENCES.items(), range(3)):
        yield Formula(name, functools.partial(_summed, terms, kept), (Gentler.CROPPED,))


def _summed(terms: Callable[[Tensor, Tensor], Tensor], kept: int, x: Tensor, target: Tensor) -> Any:
    """Divided by the sizes of its first `kept` axes: a sum, a mean of rows, or a mean."""
    return terms(x, target).sum() / x.shape[:kept].numel()
