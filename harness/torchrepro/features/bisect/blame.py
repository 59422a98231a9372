"""When one step changed both torch and its cuDNN: the old cuDNN under the new torch tells which."""

import dataclasses
from pathlib import Path

from torchrepro.features.bisect import results
from torchrepro.features.bisect.questions import Question
from torchrepro.features.bisect.results import Flip, VersionResult
from torchrepro.features.bisect.trials import Trials
from torchrepro.model.changes.search import Likeness
from torchrepro.model.environments import Environment


def assign(
    flip: Flip,
    rungs: tuple[Environment, Environment],
    sides: tuple[VersionResult, VersionResult],
    question: Question,
    trials: Trials,
) -> Flip:
    before, after = flip.before, flip.after
    if before.torch == after.torch or before.cudnn == after.cudnn:
        return flip
    if not before.cudnn or not after.cudnn:
        return flip
    mixed = dataclasses.replace(
        rungs[1].with_cudnn(before.cudnn), name=f"torch {after.torch} on cuDNN {before.cudnn}"
    )
    old_files = trials.cudnn_files(rungs[0])
    same_cuda = len({(each.stack.cuda or "").partition(".")[0] for each in (before, after)}) == 1
    if old_files and same_cuda:
        folder = str(Path(old_files[0]).parent)  # No download needed.
        mixed = dataclasses.replace(mixed, cudnn=None, cudnn_folder=folder)
    seen = question.look(mixed)
    old, new = (each.cell for each in sides)
    assert old and new
    reply = results.answer(seen, old, new)
    blame, reason = {
        Likeness.OLD: ("cudnn", f"{mixed.name} behaves as before"),
        Likeness.NEW: ("torch", f"{mixed.name} shows the change too"),
        Likeness.UNKNOWN: (None, f"{mixed.name} gave no answer ({seen.describe()})"),
    }[reply]
    return dataclasses.replace(flip, blame=blame, blame_reason=reason)
