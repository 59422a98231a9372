"""Keeping credentials, home paths and the names of people and hosts out of what gets posted."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torchrepro.model.cells.records import Cell

_HIDDEN = "<secret>"
_SHORTEST_SECRET = 8
"""A shorter value may be an ordinary word, so it is hidden only beside its name."""
_SECRET_VARIABLE = re.compile(
    r"(?i)[^=]*(TOKEN(?!IZ|S)|SECRET|PASSW|CREDENTIAL|API_?KEY|_AUTH=|_KEY=(?![a-z_]{,15}$))"
)
# A model's special tokens are no credentials.
_SECRET_NAME = (
    r"(?:[a-z][\w-]*[_-])?(?:(?<!bos.)(?<!eos.)(?<!pad.)(?<!unk.)(?<!sep.)(?<!cls.)(?<!mask.)token"
    r"|secret|passw(?:or)?d|credentials?|auth|(?:api|access|secret|private|wandb)[_-]?key)"
)
# These are the forms of Hugging Face, OpenAI and Anthropic, GitHub, GitLab, Slack, AWS and JWT.
_TOKENS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|(?:gh[pousr]|github_pat)_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s@]+@")
_BESIDE_NAMES = [
    re.compile(rf"""(?i)((?<![\w-])--{_SECRET_NAME}(?:=| |['"], )['"]?)(?!-)[^\s'"`]+"""),
    re.compile(rf"""(?i)((?<![\w-]){_SECRET_NAME}(?:=['"]?|['"]?(?::| =) ['"]))[^\s&'"`,)]+"""),
    re.compile(r"""(?i)([?&](?:sig|key|[\w-]*signature)=)[^\s&'"`]+"""),
    re.compile(r"\b(Bearer )[\w.~+/=-]{8,}"),
]
_AFTER_A_FLAG = r"(?<=\s-[ILBo])"
"""A compiler's command joins a path to its flag."""
_FOLDERS = [
    (re.compile(r"\bfile://(?=/)"), ""),
    (re.compile(r"""(["'])/[^"'\n]*/([^"'/\n]*)\1"""), r"\1\2\1"),
    (
        re.compile(rf"""(?:{_AFTER_A_FLAG}|(?<![\w/.)\]>]))(?!(?<=:)//)/+(?:[^\s/"':,;()]+/+)+"""),
        "",
    ),
]
_ANYONE = {"root", "user", "admin", "test", "runner", "localhost", "torch", "cuda", "gpu", "cpu"}


def without_credentials(text: str) -> str:
    return _USER_IN_URL.sub("", text)


def secrets_in(environ: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """The values of the variables and of the command's options that are named as secrets are."""
    named = [value for name, value in environ.items() if _SECRET_VARIABLE.match(f"{name}={value}")]
    for name, value in (*pairwise(words), *(each.partition("=")[::2] for each in words)):
        named += [value] if re.fullmatch(f"(?i)-*{_SECRET_NAME}", name) else []
    return [each for each in named if len(each) >= _SHORTEST_SECRET and not each.startswith("--")]


class Redactor:
    """`source`, `answer` and `text` each hide all that the one before does, and more."""

    def __init__(
        self,
        names: Iterable[str] = (),
        folders: Iterable[str] = (),
        secrets: Iterable[str] = (),
        homes: Sequence[str] = (),
    ) -> None:
        """`folders` are known by name, because a pattern cannot tell where one with spaces ends."""
        self._secrets = sorted(set(secrets), key=len, reverse=True)
        self._homes = _paths(homes)
        self._folders = _paths(each for each in folders if each.count("/") > 1)
        self._names = [
            re.compile(rf"(?<![A-Za-z0-9_]){re.escape(name)}(?![A-Za-z0-9_])")
            for name in sorted(set(names) - _ANYONE, key=len, reverse=True)
            if len(name) > 1
        ]

    def source(self, code: str) -> str:
        """Without known secrets, and with `~` for the home folder. Python stays valid."""
        code = self._without_secrets(code)
        for home in self._homes:
            code = home.sub(r"~\1", code)
        return code

    def answer(self, value: Any) -> Any:
        """Each string within it, also without what is named as a secret. Paths stay usable."""
        if isinstance(value, str):
            value = without_credentials(self.source(value))
            for pattern in _BESIDE_NAMES:
                value = pattern.sub(rf"\1{_HIDDEN}", value)
        elif isinstance(value, dict):
            value = {self.answer(key): self.answer(each) for key, each in value.items()}
        elif type(value) in (list, tuple):
            value = type(value)(map(self.answer, value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            value = dataclasses.replace(value, **self.answer(fields))
        return value

    def text(self, text: str) -> str:
        """A program's message, also without any folder, user or host."""
        text = self._without_secrets(text)
        for folder in self._folders:
            text = folder.sub(lambda found: "" if found[1] else ".", text)
        for home in self._homes:  # Its name may have spaces, at which the patterns would stop.
            text = home.sub(r"/home\1", text)
        text = self.answer(text)
        for pattern, stand_in in _FOLDERS:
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

    def _without_secrets(self, text: str) -> str:
        for each in self._secrets:
            text = text.replace(each, _HIDDEN)
        return _TOKENS.sub(_HIDDEN, text)


def _paths(folders: Iterable[str]) -> list[re.Pattern[str]]:
    """Patterns for them, the deepest first. Each one's group is the slash that follows, if any."""
    whole = sorted({each.rstrip("/") for each in folders} - {""}, key=len, reverse=True)
    start = rf"(?:file://|{_AFTER_A_FLAG}|(?<![\w/~.]))"
    return [re.compile(rf"{start}{re.escape(each)}(?![\w-])(/?)") for each in whole]
