"""Running a step before benchmark mode's first call, to learn whether that will autotune."""

from __future__ import annotations

from typing import Any

from torchrepro.shared.operators.traits import Family
from torchrepro.worker.backend import flags
from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall


class _UntilAConvolution(DispatchMode):
    """It stops before the first one, so that cuDNN keeps no plan from a rehearsal."""

    has_met_one = False

    def handle(self, call: OpCall) -> Any:
        if call.traits.family is Family.CONVOLUTION:
            self.has_met_one = True
            raise RuntimeError("the rehearsal is over")
        return call.run()


def autotunes(subject: LoadedCase) -> bool:
    """Whether the step has a convolution, which is all that benchmark mode tunes."""
    mode = _UntilAConvolution()
    try:
        with flags.uncompiled(), mode:
            subject.set_up(subject.make())()
    except Exception:  # What is left of the step may have one. The real call reports any error.
        return True
    return mode.has_met_one
