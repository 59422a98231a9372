"""What an exception or a warning means for a cell, and where in the case it came from."""

from __future__ import annotations

import os
import re
import traceback
import warnings

import torch

from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.tasks import Raised
from torchrepro.worker.cases import compiler_errors
from torchrepro.worker.cases.make import Skipped

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|std::bad_alloc|_STATUS_ALLOC_FAILED"
)


class CaseError(Exception):
    """The case breaks the harness's rules, so the cell says nothing of the stack."""


class RankError(Exception):
    """What another rank raised, as that rank read it."""

    def __init__(self, raised: Raised, outcomes: dict[bool, Outcome]) -> None:
        super().__init__(raised, outcomes)
        self.raised = raised
        self.outcomes = outcomes
        """By whether it was in the step."""


def of_rank(error: BaseException, rank: int, path: str) -> RankError:
    raised = describe(error, path)
    outcomes = {each: outcome_of(error, in_step=each) for each in (False, True)}
    return RankError(Raised(f"{raised.message}\non rank {rank}", raised.location), outcomes)


def outcome_of(error: BaseException, *, in_step: bool) -> Outcome:
    if isinstance(error, RankError):
        return error.outcomes[in_step]
    if isinstance(error, Skipped):
        return Outcome.SKIP
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return Outcome.OOM
    if not in_step or isinstance(error, (CaseError, ModuleNotFoundError)):
        return Outcome.INCONCLUSIVE
    if isinstance(error, AssertionError) and not _raised_by_torch(error):
        return Outcome.WRONG
    return Outcome.ERROR


def describe(error: BaseException, path: str) -> Raised:
    if isinstance(error, RankError):
        return error.raised
    text = str(error)
    location = None
    if isinstance(error, SyntaxError) and error.filename:
        text = error.msg
        location = _place(error.filename, error.lineno, error.text)
    else:
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename == path:
                location = _place(path, frame.lineno, frame.line)
    plain = isinstance(error, (CaseError, Skipped))
    message = text if plain else f"{type(error).__name__}: {text}".rstrip(": ")
    if headline := compiler_errors.headline(error):
        message = f"{headline}\n{message}"
    return Raised(message[:4000], location)


def describe_warnings(caught: list[warnings.WarningMessage]) -> tuple[str, ...]:
    texts = (f"{each.category.__name__}: {each.message}"[:400] for each in caught)
    return tuple(dict.fromkeys(texts))[:10]


def gpu_fault() -> str | None:
    """CUDA reports a fault late, so a library that meets it first may name another cause."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).split("\n")[0]
    return None


def _place(path: str, line: int | None, code: str | None) -> str:
    return f"{os.path.basename(path)}:{line}   {(code or '').strip()[:200]}".rstrip()


def _raised_by_torch(error: BaseException) -> bool:
    """torch's own `assert`s refuse a call; only the case's and `torch.testing`'s judge values."""
    module = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
    return module.split(".")[0] == "torch" and not module.startswith("torch.testing")
