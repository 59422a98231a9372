"""Operators on sparse tensors, held against the same on dense ones."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.oracles.formulas.sparse import FORMS
from torchrepro.worker.judge.references import placing
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors.plain import is_plain, is_sparse
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall

_MOST_LOST = 0.01
"""Of its terms' sizes. A sum in float32 loses so much only once it has stalled."""
_SPARSIFY = {"dense_dim", "sparse_dim"}
"""The parameters of the operators that make a dense tensor sparse."""


def applies(call: LiveCall) -> bool:
    operator = describe(call.function)
    if not (operator.traits.dense_form or operator.name in FORMS):
        return False
    tensors = tensors_in((call.args, call.kwargs))
    if not any(map(is_sparse, tensors)) and _SPARSIFY.isdisjoint(
        describe(call.function).parameters
    ):
        return False
    return all(is_plain(each) or is_sparse(each) for each in tensors)


class Pending:
    """Made before the call runs."""

    def __init__(self, call: OpCall) -> None:
        if not placing.fits(sum(each.numel() for each in call.tensors), call.device):
            raise placing.TooLarge
        self._dense = call.mapped(placing.once_each(_dense))
        self._form = FORMS.get(call.name)
        first = call.tensors[0].detach()
        self._sums = None
        if (
            call.traits.dense_form == "itself"
            and first.is_sparse
            and first.dtype is torch.float32
            and not first.is_coalesced()
        ):
            wide = first.double()  # Its entries are added up as it is made dense.
            sizes = torch.sparse_coo_tensor(wide._indices(), wide._values().abs(), wide.shape)
            self._sums = wide.to_dense(), magnitudes.rms(sizes.to_dense())
        if self._form:
            last = [each for each in call.tensors if is_sparse(each)][-1]
            self._form = functools.partial(self._form, _stored(last))

    def judge(self, returned: Any) -> Judgement:
        call, result = self._dense, tensors_in(returned)[0]
        if not placing.fits(result.numel(), result.device):
            return unchecked(Reason.TOO_LARGE)
        # An element that is not stored counts as zero, even beside an infinity.
        if not all(magnitudes.is_finite(e) for e in call.floats if not e.is_complex()):
            return unchecked(Reason.NOT_PLAIN, "sparse tensors beside NaN or Inf")
        got = _dense(result)
        if (
            self._sums
            and got.dtype is torch.float32
            and magnitudes.rms(got - self._sums[0].to(got)) > _MOST_LOST * self._sums[1]
        ):
            return judging.judge_outputs(lambda x: x.to(got.dtype), self._sums[:1], {}, got)
        if call.traits.dense_form == "itself":
            return judging.judge_outputs(
                lambda x: x.to(got.dtype).clone(), call.tensors[:1], {}, got
            )

        def reference(*tensors: torch.Tensor) -> Any:
            own = dict(zip(map(id, call.tensors), tensors))
            dense = call.mapped(lambda each: own[id(each)])
            return dense.run(self._form)

        return judging.judge_outputs(reference, call.tensors, {}, got)


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """An element may be stored, and still be zero."""
    listed = tensor.detach().to_sparse()
    ones = torch.ones_like(listed._values(), dtype=torch.float32)
    return torch.sparse_coo_tensor(listed._indices(), ones, listed.shape).to_dense() > 0


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense() if is_sparse(tensor) else tensor.detach().clone()
