"""The first lines of an exported script, which set its process up as the cell's was."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.tasks import FlagCode


@dataclass(frozen=True)
class Preamble:
    job: Job
    header: str
    flags: FlagCode
    timeout: float | None

    def environment(self, more: Mapping[str, str] | None = None) -> list[str]:
        env = {**(more or {}), **self.job.variant.env}
        if self.job.case.is_script and self.job.mode.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""  # A plain script picks its own device.
        return ["import os", f"os.environ.update({env!r})"] if env else []

    def settings(self, *, with_attention: bool) -> list[str]:
        lines = list(self.flags.cell)
        if with_attention or self.job.variant.attention:
            lines += self.flags.attention
        if self.job.mode.device == "cpu":
            lines.append(f"torch.set_num_threads({self.job.variant.threads})")
        if self.timeout:
            lines.append("import faulthandler")
            lines.append(f"faulthandler.dump_traceback_later({self.timeout}, exit=True)")
        return lines
