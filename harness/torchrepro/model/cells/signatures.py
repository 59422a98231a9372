"""The key phrase of an error, equal from run to run, and matching users' phrases against it."""

import re

_LONGEST = 200
_NOISE = [
    (re.compile(r"\b(torch\.)?AcceleratorError\b"), "RuntimeError"),  # torch 2.8 renamed it.
    (re.compile(r"https?://\S+"), "URL"),
    (re.compile(r"""(?<![\w)\]])["']?(?:\.{0,2}/[\w.+@~-]+){2,}["']?(?::\d+)?"""), "PATH"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b"), "ADDRESS"),
    (re.compile(r"(?<![\w.])-?\d+(?:[.,]\d+)*(?:e[+-]?\d+)?(?:x\d+)*(?![a-zA-Z_\d])"), "N"),
    (re.compile(r"\bN(?:, ?N\b)+"), "N"),
    (re.compile(r"; "), ", "),
    (re.compile(r"\s+"), " "),
]


def of_message(message: str) -> str:
    """The first line, without addresses, paths and sizes."""
    phrase = message.strip().split("\n")[0][:2000]
    if status := re.search(r"\bCU(?:DNN|BLAS)_STATUS_[A-Z_]+", phrase):
        phrase = phrase[: status.end()]  # The advice that follows changes between releases.
    return _without_noise(phrase)[:_LONGEST].rstrip(" .")


def shown(signature: str | None) -> str:
    """Without torch's request for a better message, which says nothing of the failure."""
    return (signature or "").partition(". (Could this error message")[0]


def headline(outcome: str, signature: str | None) -> str:
    return f"{outcome}: {shown(signature)}" if signature else outcome


def mentions(signature: str, phrase: str) -> bool:
    """Whether `phrase` stands in the signature as whole words. It may keep its numbers."""
    return any(
        re.search(rf"(?<!\w){re.escape(form)}(?!\w)", signature)
        for form in {phrase.strip().rstrip("."), _without_noise(phrase).rstrip(".")}
        if form
    )


def _without_noise(text: str) -> str:
    for pattern, stand_in in _NOISE:
        text = pattern.sub(stand_in, text)
    return text.strip()
