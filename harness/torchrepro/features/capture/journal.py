"""Reading the scratch folder that `worker/journal.py` left, however the program ended."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchrepro.codec import decode
from torchrepro.model.calls import Call, Failure, Recording

_SLOT = struct.Struct("5q")
_ASKED = ("SIGTERM", "SIGINT", "SIGHUP")


class _Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, list[Any]] = defaultdict(list)
        self.flight = b"\0"
        with contextlib.suppress(FileNotFoundError), (folder / "journal").open() as file:
            self.flight = (folder / "flight").read_bytes()
            for line in file:
                with contextlib.suppress(ValueError):  # The process died in mid-line.
                    entry = json.loads(line)
                    self.entries[entry["kind"]].append(entry)
        self._numbered = {
            each["number"]: each
            for kind in ("call", "site", "backward")
            for each in self.entries[kind]
        }
        self._outputs = {each["number"]: each["outputs"] for each in self.entries["outputs"]}

    def last(self, kind: str) -> dict[str, Any]:
        return self.entries[kind][-1] if self.entries[kind] else {}

    def in_flight(self) -> Sequence[int] | None:
        """The call entered last, of those that never returned."""
        latest = max(_SLOT.iter_unpack(self.flight[:-1]), default=(0,))
        return latest[1:] if latest[0] > 0 and not self.flight[-1] else None

    def returned_last(self) -> Call | None:
        latest = min(_SLOT.iter_unpack(self.flight[:-1]), default=(0,))
        return self.call(*latest[1:4]) if latest[0] < 0 and not self.flight[-1] else None

    def call(self, number: int, backward: int = -1, site: int | None = None) -> Call:
        entry = self._numbered[number]
        place = self._numbered[entry["site"] if site is None else site]
        outputs = self._outputs.get(number, [])
        facts = {**self._numbered.get(backward, {}), **entry, "site": place, "outputs": outputs}
        return decode(Call, facts)

    def failure(self, kind: str, flight: Sequence[int], message: str, saved: str) -> Failure:
        number, backward, site, order = flight
        tensors = self.folder / f"{saved}-{number}.pt"
        call = self.call(number, backward, site)
        memory = self.last("memory") if call.device == "cuda" else {}
        found = (memory["free"], memory["total"]) if memory else ()
        return Failure(
            kind, call, order, message, str(tensors) if tensors.exists() else None, found
        )


def read(folder: Path, death: str | None = None, *, was_stopped: bool = False) -> Recording:
    """`death` says how the process ended, if its status was not 0."""
    journal = _Journal(folder)
    failure = _failure(journal, death, was_stopped)
    backwards = defaultdict(list)
    for each in journal.entries["backward"]:
        backwards[each["call"]].append(each)
    calls = [failure.call] if failure else []
    for entry in journal.entries["call"]:
        if not entry["extra"]:
            for backward in _widest(backwards[entry["number"]]) or [-1]:
                call = journal.call(entry["number"], backward)
                if not failure or dataclasses.replace(call, site=calls[0].site) != calls[0]:
                    calls.append(call)
    explained = failure is not None and failure.kind in ("raised", "died", "unfinished")
    return Recording(
        torch=journal.last("start").get("torch"),
        calls=tuple(calls),
        failure=failure,
        error=None if explained or was_stopped else journal.last("end").get("error", death),
        last=journal.returned_last(),
        stopped=journal.last("stopped").get("after"),
        unseen=tuple(each["what"] for each in journal.entries["unseen"]),
        left_out=sum(each["extra"] for each in journal.entries["call"]),
        is_cut_short=bool(journal.flight[-1]),
    )


def _widest(backwards: Sequence[Any]) -> list[int]:
    """Without those that another repeats and adds to: an RNN's gradients arrive one by one."""
    return [
        each["number"]
        for each in backwards
        if not any(
            other is not each
            and other["order"] >= each["order"]
            and all(other["gradients"].get(k) == v for k, v in each["gradients"].items())
            for other in backwards
        )
    ]


def _failure(journal: _Journal, death: str | None, was_stopped: bool) -> Failure | None:
    raised, end, flight = journal.last("raised"), journal.last("end"), journal.in_flight()
    if end.get("by_call"):
        return journal.failure("raised", raised["flight"], raised["error"], "raised")
    if flight and death and not end:
        return journal.failure(
            "unfinished" if was_stopped or death.endswith(_ASKED) else "died",
            flight,
            death,
            "flight",
        )
    if nan := journal.last("nan"):
        message = "its output has NaN, though its inputs are finite"
        return journal.failure("nan", nan["flight"], message, "nan")
    if raised:
        return journal.failure("caught", raised["flight"], raised["error"], "raised")
    return None
