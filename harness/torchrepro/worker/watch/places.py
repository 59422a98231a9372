"""The user's line behind a call or an exception. It needs no torch."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from enum import Enum
from types import FrameType, TracebackType

from torchrepro.shared.logs.watch_log import CallSite, Failure
from torchrepro.worker.backend import distributions
from torchrepro.worker.watch.callers import PACKAGE, is_stand_in

_STANDARD = os.path.dirname(traceback.__file__) + os.sep
"""sysconfig would import more, and `is_users` is asked during imports."""
_OPERATORS_FILE = os.path.join("torch", "_ops.py")
_TRITON_RUNTIME = os.path.join("", "triton", "runtime", "")
_HANDS_OVER = "handle_torch_function"
_MOST_CHARACTERS = 4000

Line = tuple[str, int]


class _Owner(Enum):
    FRAMEWORK = 0
    LIBRARY = 1
    USER = 2


class Places:
    def __init__(self, root: str) -> None:
        self._root = os.path.join(root, "")
        self._known: dict[object, CallSite] = {}

    def of(
        self, lines: Iterable[Line], module: str | None = None, within: str | None = None
    ) -> CallSite | None:
        """From a stack, innermost first: the user's line, or else a library's."""
        own = library = None
        for line in lines:
            owner = _owner(line[0])
            if owner is _Owner.USER:
                own = line
                break
            if owner is _Owner.LIBRARY:
                library = library or line
        key = (own, library, module, within)
        if key not in self._known:
            shown = own or library
            if shown is None:
                return None
            inside = f"{self._name(library[0])}:{library[1]}" if own and library else None
            code = linecache.getline(*shown).strip()[:160]
            self._known[key] = CallSite(
                self._name(shown[0]), shown[1], code, module, inside, within
            )
        return self._known[key]

    def failure(self, error: BaseException) -> Failure:
        hide_own_frames(error)
        entries = traceback.walk_tb(error.__traceback__)
        lines = [(frame.f_code.co_filename, number) for frame, number in entries]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            lines.append((error.filename, error.lineno))
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        return Failure(message(error), self.of(reversed(lines)), text[-_MOST_CHARACTERS:])

    def _name(self, file: str) -> str:
        path = os.path.abspath(file)
        if _owner(file) is _Owner.LIBRARY:
            _, is_in_site, rest = path.rpartition("-packages" + os.sep)
            return (
                rest if is_in_site or not (installed := distributions.of(file)) else installed.path
            )
        return path[len(self._root) :] if path.startswith(self._root) else os.path.basename(file)


def stack(frame: FrameType | None, until: FrameType | None = None) -> Iterator[Line]:
    while frame is not None and frame is not until:
        if not is_stand_in(frame.f_code):
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def is_frameworks(file: str) -> bool:
    return _owner(file) is _Owner.FRAMEWORK


def is_users(file: str) -> bool:
    return _owner(file) is _Owner.USER


def message(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".rstrip(": ")[:_MOST_CHARACTERS]
    except Exception:
        return type(error).__name__


def hide_own_frames(error: BaseException) -> None:
    """Leave the error and its causes with the tracebacks that they would have had unwatched."""
    chain: list[BaseException | None] = [error]
    for each in chain:
        if each is not None:
            each.__traceback__ = _without_own_frames(each.__traceback__)
            chain += [link for link in (each.__cause__, each.__context__) if link not in chain]


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    was_own = False
    while entry is not None:
        code = entry.tb_frame.f_code
        is_own = code.co_filename.startswith(PACKAGE) or is_stand_in(code)
        was_handed_over = len(kept) > 1 and kept[-1].tb_frame.f_code.co_name == _HANDS_OVER
        if was_handed_over and kept[-2].tb_frame.f_code is code:
            kept[-2:] = [entry]  # A function of torch's, which the function mode has called again.
        elif not is_own and not (was_own and code.co_filename.endswith(_OPERATORS_FILE)):
            kept.append(entry)
        was_own, entry = is_own, entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None]):
        outer.tb_next = inner
    return kept[0] if kept else None


@functools.cache
def _owner(file: str) -> _Owner:
    torch_file = getattr(sys.modules.get("torch"), "__file__", None) or PACKAGE
    if file.startswith((PACKAGE, os.path.dirname(torch_file) + os.sep, "<frozen ", "<eval_with")):
        return _Owner.FRAMEWORK
    if _TRITON_RUNTIME in file:
        return _Owner.FRAMEWORK
    if "site-packages" in file or "dist-packages" in file:
        return _Owner.LIBRARY
    if file.startswith(_STANDARD):
        return _Owner.FRAMEWORK
    return _Owner.LIBRARY if distributions.of(file) else _Owner.USER  # As `pip --target` leaves it.
