"""The lines of an exported script that set its process up as the cell's was."""

from __future__ import annotations

from torchrepro.services.execution.runner import Job

_ATTENTION = {"cudnn": "cudnn", "flash": "flash", "efficient": "mem_efficient", "math": "math"}


def before_torch(job: Job) -> list[str]:
    env = {**job.variant.env, **({"CUDA_VISIBLE_DEVICES": ""} if _hides_gpus(job) else {})}
    return ["import os", f"os.environ.update({env!r})"] if env else []


def flags(job: Job, *, with_attention: bool) -> list[str]:
    mode, pinned = job.mode, job.variant.attention
    if mode.device == "cpu":
        threads = f"torch.set_num_threads({job.variant.threads})"
        return [f"torch.backends.mkldnn.enabled = {mode.onednn}", threads]
    lines = [f"torch.backends.cudnn.enabled = {mode.cudnn}"]
    lines += [f"torch.backends.cudnn.benchmark = {mode.benchmark}"] * mode.cudnn
    lines += ["torch.backends.cudnn.deterministic = True"] * mode.deterministic
    lines += ["torch.backends.cudnn.allow_tf32 = False"] * (not mode.tf32)
    allowed = {"cudnn": False} if with_attention and not mode.cudnn else {}
    if pinned and (mode.cudnn or pinned != "cudnn"):
        allowed = {name: name == pinned for name in _ATTENTION}
    return lines + [attention_switch(name, on) for name, on in allowed.items()]


def attention_switch(name: str, on: bool) -> str:
    return f"torch.backends.cuda.enable_{_ATTENTION[name]}_sdp({on})"


def _hides_gpus(job: Job) -> bool:
    """A plain script picks its own device."""
    return job.case.is_script and job.mode.device == "cpu"
