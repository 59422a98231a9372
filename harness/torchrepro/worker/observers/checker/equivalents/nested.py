"""A call on nested tensors, held against the same call on each sample as a batch of one."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.oracles.formulas.nested import CONSTRUCTORS, FORMS
from torchrepro.worker.ops import descriptions, judging
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in, with_tensors
from torchrepro.worker.watch.observer import LiveCall

_AT_EACH_END = 4
"""So many samples are compared, with the longest and the shortest."""
NO_FORM = unchecked(Reason.NOT_PLAIN, "nested tensors, across their samples")

Parts = Sequence[torch.Tensor]


def applies(call: LiveCall) -> bool:
    return call.name in FORMS or any(e.is_nested for e in tensors_in((call.args, call.kwargs)))


def is_jagged(tensor: torch.Tensor) -> bool:
    return tensor.is_nested and tensor.layout is not torch.strided


@dataclass(frozen=True)
class _Operand:
    """A tensor as plain parts, which the judge copies and differentiates."""

    parts: Parts
    whole: Callable[[Parts], torch.Tensor]
    sample: Callable[[Parts, int], torch.Tensor]


def judge(call: LiveCall, result: Any) -> Judgement:
    """After the call. Its gradient is judged too, if it has one."""
    wants_grad, results = torch.is_grad_enabled(), tensors_in(result)
    given = tensors_in((call.args, call.kwargs))
    batch = next((each for each in (*given, *results) if each.is_nested), None)
    if any(each is other for each in results for other in given):
        return unchecked(Reason.NOT_PLAIN, "nested tensors, in place")
    if batch is None or not all(e.is_nested or is_plain(e) for e in given):
        return NO_FORM
    try:
        return _judge(call, given, results, batch, wants_grad=wants_grad)
    except (RuntimeError, NotImplementedError, ValueError):  # It cannot be taken apart.
        return NO_FORM


def _judge(
    call: LiveCall, given: Parts, results: Parts, batch: torch.Tensor, *, wants_grad: bool
) -> Judgement:
    if len(given) == len(call.args) == len(results) == 1 and not (
        results[0].dim() or "dim" in call.kwargs
    ):
        with isolation.isolated():  # It reduces all of the samples to one number.
            everything = _joined(batch.detach().unbind())
        return judging.judge_outputs(call.function, [everything], call.kwargs, results[0])
    with isolation.isolated():
        if not all(each.dim() and each.size(0) == batch.size(0) for each in results):
            return NO_FORM
        picked = _picked([each.numel() for each in batch.unbind()])
        shapes = [[each.shape for each in _samples(result, picked)] for result in results]
        got = [_joined(_samples(each, picked)) for each in results]
        weight = descriptions.by_parameter(call.function, call.args, call.kwargs).get("weight")
        form = (FORMS if any(each.is_nested for each in given) else CONSTRUCTORS | FORMS).get(
            call.name
        )
        is_whole = form is not None
        operands = [_operand(e, None if is_whole or e is weight else batch) for e in given]

    def run(function: Any, tensors: Iterator[torch.Tensor], *leading: Any) -> list[torch.Tensor]:
        args, kwargs = with_tensors((tuple(call.args), call.kwargs), tensors)
        return tensors_in(function(*leading, *args, **kwargs))

    def by_operand(parts: Parts) -> Iterator[tuple[_Operand, Parts]]:
        supply = iter(parts)
        return ((each, [next(supply) for _ in each.parts]) for each in operands)

    def one_by_one(*parts: torch.Tensor) -> list[torch.Tensor]:
        found = []
        for place, at in enumerate(picked):
            tensors = (each.sample(own, at) for each, own in by_operand(parts))
            leading = (at, shapes[0][place]) if is_whole else ()
            found.append(run(form or call.function, tensors, *leading))
        if form is None and [[each.shape for each in own] for own in zip(*found)] != shapes:
            raise ValueError("it mixes its samples")
        return [_joined(own) for own in zip(*found)]

    def together(*parts: torch.Tensor) -> list[torch.Tensor]:
        with torch._C._EnableTorchFunction():  # Attention on jagged tensors is written there.
            found = run(call.function, (each.whole(own) for each, own in by_operand(parts)))
            return [_joined(_samples(each, picked)) for each in found]

    parts = [part for each in operands for part in each.parts]
    found = judging.judge_outputs(one_by_one, parts, {}, got)
    if found.reason is Reason.JUDGE_FAILED:
        return NO_FORM
    if found.outcome.failed or not (wants_grad and any(each.requires_grad for each in results)):
        return found
    return judging.judge_whole(together, parts, {}, reference=one_by_one)


def _picked(sizes: list[int]) -> list[int]:
    numbers = range(len(sizes))
    ends = (sizes.index(max(sizes)), sizes.index(min(sizes)))
    return sorted({*numbers[:_AT_EACH_END], *numbers[-_AT_EACH_END:], *ends})


def _samples(tensor: torch.Tensor, picked: list[int]) -> list[torch.Tensor]:
    samples = tensor.unbind()
    return [samples[at][None] for at in picked]


def _joined(samples: Parts) -> torch.Tensor:
    return torch.cat([each.reshape(-1) for each in samples])


def _operand(x: Any, batch: torch.Tensor | None) -> _Operand:
    """A dense one is cut into samples if it has the axes of `batch`, and the first as long."""
    if is_jagged(x):
        return _jagged(x)
    if x.is_nested:
        parts = [each.detach().requires_grad_(x.requires_grad) for each in x.unbind()]
        return _Operand(parts, _strided, lambda own, at: own[at][None])
    is_cut = batch is not None and x.dim() == batch.dim() and len(x) == batch.size(0)
    return _Operand(
        [x], lambda own: own[0], lambda own, at: own[0][at : at + 1] if is_cut else own[0]
    )


def _strided(parts: Parts) -> torch.Tensor:
    return torch.nested.as_nested_tensor(list(parts))


def _jagged(x: Any) -> _Operand:
    """It keeps its own offsets, by which torch tells that two operands have the same lengths."""
    views = importlib.import_module("torch.nested._internal.nested_tensor")
    starts, axis = x._offsets.tolist(), x._ragged_idx - 1
    lengths = (x._offsets.diff() if x._lengths is None else x._lengths).tolist()

    def whole(own: Parts) -> Any:
        ends = {e: getattr(x, f"_maybe_{e}", None) for e in ("min_seqlen", "max_seqlen")}
        known = {name: each for name, each in ends.items() if each is not None}
        given = (own[0], x._offsets, x._lengths, x._ragged_idx)
        return views.nested_view_from_values_offsets_lengths(*given, **known)

    values = x._values.detach().requires_grad_(x.requires_grad)
    return _Operand(
        [values], whole, lambda own, at: own[0].narrow(axis, starts[at], lengths[at])[None]
    )
