"""What one run of a user's command came to: as a whole, and in each of its pytest tests."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.model.errors import Exit
from torchrepro.model.programs import watched_runs
from torchrepro.shared.messages.endings import Ended, Frame
from torchrepro.shared.messages.outcomes import Outcome

_TAIL = 12
"""How many of the output's last lines can explain a failure."""
_PYTEST_DID_NOT_RUN = range(2, 6)
_TRACEBACK = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)
_FATAL = re.compile(r"Fatal Python error: (.+)")
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_CHILD_FAILED = re.compile(
    r"(ChildFailedError|CalledProcessError|ProcessExitedException)\b|worker '\w+' crashed"
)
_IMPORT_FAILED = re.compile(r"(SystemExit.*\n)?(ImportError|ModuleNotFoundError|SyntaxError)\b")
_SHOWS_VALUES = re.compile(r"AssertionError(: assert |$)")
"""A bare `assert`. pytest adds the values to its message, and those differ between versions."""
_LIBRARY = re.compile(
    r"^<|/(site|dist)-packages/|/lib(64)?/python3[.\dt]*/|/torchrepro/worker/|/torchinductor_"
)


@dataclass(frozen=True)
class CommandRun:
    status: int | None
    """Negative for a signal, and None if it ran out of time."""
    endings: tuple[Ended, ...] = ()
    output: str = ""
    """The end of what it printed."""
    is_pytest: bool = False


def tests(run: CommandRun) -> dict[str, Ended]:
    """By id, in the order in which they ran. One that never ended shares the command's fate."""
    found: dict[str, Ended] = {}
    for each in run.endings:
        if each.test is not None:
            found[each.test] = max(found.get(each.test, each), each, key=_weight)
    return {
        test: _unwrapped(each, run) if each.outcome else _death(run) or _cut_short(run)
        for test, each in found.items()
    }


def whole(run: CommandRun) -> Ended:
    if death := _death(run):
        return death
    ended = [each for _, each in sorted(tests(run).items())]
    if bad := [each for each in ended if each.outcome not in (Outcome.PASS, Outcome.SKIP)]:
        return min(bad, key=lambda each: each.outcome is Outcome.INCONCLUSIVE)
    if ended and all(each.outcome is Outcome.SKIP for each in ended):
        return ended[0]
    if run.is_pytest and (run.status in _PYTEST_DID_NOT_RUN or (run.status and not ended)):
        own = next((each.message for each in run.endings if each.is_main), None)
        return Ended(Outcome.INCONCLUSIVE, message=own or f"pytest did not run: {_tail(run)}")
    if run.status == 0:
        return Ended(Outcome.PASS)
    if run.status == Exit.UNKNOWN:  # As for `git bisect run`, and as a check that has a gap ends.
        return Ended(Outcome.INCONCLUSIVE, message=f"exit status {run.status}: {_tail(run)}")
    own_ending = next((each for each in run.endings if each.is_main), Ended(Outcome.ERROR))
    return _unwrapped(own_ending, run)


def key_phrase(outcome: Outcome, message: str, code: str) -> str:
    """The words by which a failure is known from version to version. `code` is the user's line."""
    if outcome is Outcome.OOM:
        return "out of memory"
    if _SHOWS_VALUES.match(message) and code:
        return f"AssertionError: {code}"
    first, _, rest = message.partition("\n")
    return f"{first} {rest.strip()}" if first.endswith(":") else first


def is_failed_import(message: str) -> bool:
    return _IMPORT_FAILED.match(message) is not None


def users_frame(frames: Sequence[Frame], torch_folder: str | None) -> Frame | None:
    """The innermost one that is not in a library."""
    own = [
        each
        for each in frames
        if not _LIBRARY.search(each.file) and not each.file.startswith(f"{torch_folder}/")
    ]
    return own[-1] if own else None


def _weight(ending: Ended) -> tuple[bool, bool, bool]:
    """A test is heard of several times. An exception says most, and a start least."""
    outcome = ending.outcome
    return bool(ending.frames), bool(outcome and outcome.failed), outcome is not None


def _death(run: CommandRun) -> Ended | None:
    if run.status is None:
        return Ended(Outcome.TIMEOUT, message="no end in time", frames=_dumped(run.output))
    if run.status >= 0:
        return None
    return _crash(watched_runs.death(run.status).removeprefix("killed by "), run)


def _crash(name: str, run: CommandRun) -> Ended:
    frames = _dumped(run.output)
    if any("importlib._bootstrap" in each.file for each in frames):
        return Ended(Outcome.INCONCLUSIVE, message=f"{name} during an import", frames=frames)
    return Ended(Outcome.CRASH, message=name, frames=frames)


def _cut_short(run: CommandRun) -> Ended:
    return Ended(Outcome.INCONCLUSIVE, message=f"the test did not end: {_tail(run)}")


def _unwrapped(ending: Ended, run: CommandRun) -> Ended:
    """The failure behind one that only says that another process failed, or gives no reason."""
    message = ending.message
    if not ending.outcome or not ending.outcome.failed:
        return ending
    if message and not _CHILD_FAILED.match(message):
        # torch passes on a worker's error as text. A compiler's message may quote one, too.
        inner = None if message.startswith("compiling failed") else _printed(message)
        return dataclasses.replace(inner, frames=ending.frames + inner.frames) if inner else ending
    # The first rank to fail has the cause. The others then lose their connections.
    if child := next((each for each in run.endings if not each.is_main and not each.test), None):
        return child
    if fatal := _FATAL.search(run.output):
        return _crash(_SIGNALS.get(fatal[1], fatal[1]), run)
    if message:
        return ending
    printed = _printed(run.output)
    if printed and (printed.message or "").partition("\n")[0] in _tail(run):
        return printed
    return dataclasses.replace(ending, message=f"exit status {run.status}\n{_tail(run)}".strip())


def _printed(text: str) -> Ended | None:
    """The last traceback in a text."""
    _, found, rest = text.rpartition(_TRACEBACK)
    error = re.search(r"^(?:\w+\.)*(\S.*(?:\n.+)*)", rest, re.MULTILINE)
    if not found or error is None:
        return None
    message = error[1]
    outcome = Outcome.INCONCLUSIVE if is_failed_import(message) else Outcome.ERROR
    return Ended(outcome, message=message, frames=_frames(rest[: error.start()]))


def _dumped(output: str) -> tuple[Frame, ...]:
    """The stack that faulthandler printed for the thread that died. It starts at the inner end."""
    dump = re.search(r"^(?:Current thread|Stack \(most).*((?:\n  .+)*)", output, re.MULTILINE)
    return _frames(dump[1])[::-1] if dump else ()


def _frames(text: str) -> tuple[Frame, ...]:
    return tuple(Frame(file, int(line)) for file, line in _FRAME.findall(text))


def _tail(run: CommandRun) -> str:
    return "\n".join([line for line in run.output.splitlines() if line.strip()][-_TAIL:])
