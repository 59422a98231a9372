"""Results get published, so their text holds no user, host, absolute path or credential."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping

from torchrepro.model.cells.records import Cell

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|API_?KEY|_KEY$|_AUTH$", re.IGNORECASE)
_ANYONE = {"root", "user", "admin", "test", "runner", "localhost", "torch", "cuda", "gpu", "cpu"}
_USER_IN_URL = re.compile(r"(?<=://)[^/\s@]+@")
_PATTERNS = [
    (_USER_IN_URL, ""),
    (re.compile(r"(?i)\b((?:\w*_)?(?:token|secret|password|api_?key)=)[^\s&'\"]+"), r"\1<secret>"),
    (re.compile(r"\bBearer [\w.~+/=-]{8,}"), "Bearer <secret>"),
    (re.compile(r"\bfile://(?=/)"), ""),
    (re.compile(r"""(["'])/[^"'\n]*/([^"'/\n]*)\1"""), r"\1\2\1"),
    (re.compile(r"""(?<![\w/.)\]>])(?!(?<=:)//)/+(?:[^\s/"':,;()]+/+)+"""), ""),
]


def without_credentials(text: str) -> str:
    return _USER_IN_URL.sub("", text)


class Redactor:
    def __init__(
        self,
        names: Iterable[str] = (),
        folders: Iterable[str] = (),
        environ: Mapping[str, str] = {},
    ) -> None:
        """`folders` are known by name, because a pattern cannot tell where one with spaces ends."""
        secrets = [v for k, v in environ.items() if _SECRET_NAME.search(k) and len(v) >= 8]
        self._literals = [(each, "<secret>") for each in secrets]
        for folder in sorted({each.rstrip("/") for each in folders}, key=len, reverse=True):
            if folder.count("/") > 1:
                self._literals += [(folder + "/", ""), (folder, ".")]
        self._literals = [
            (rf"(?<![\w/]){re.escape(old)}" if old.startswith("/") else re.escape(old), new)
            for old, new in self._literals
        ]
        self._names = [
            re.compile(rf"(?<![A-Za-z0-9_]){re.escape(name)}(?![A-Za-z0-9_])")
            for name in sorted(set(names) - _ANYONE, key=len, reverse=True)
            if len(name) > 1
        ]

    def text(self, text: str) -> str:
        for literal, stand_in in self._literals:
            text = re.sub(literal + (r"(?![\w-])" if stand_in == "." else ""), stand_in, text)
        for pattern, stand_in in _PATTERNS:
            text = pattern.sub(stand_in, text)
        for name in self._names:
            text = name.sub("<name>", text)
        return text

    def cell(self, cell: Cell) -> Cell:
        return dataclasses.replace(
            cell,
            message=cell.message and self.text(cell.message),
            location=cell.location and self.text(cell.location),
            source=cell.source and without_credentials(cell.source),
            warnings=tuple(map(self.text, cell.warnings)),
            notes=tuple(map(self.text, cell.notes)),
            graph_breaks=tuple(map(self.text, cell.graph_breaks)),
        )
