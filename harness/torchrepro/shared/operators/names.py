"""The ways in which one operator's name is written."""

from __future__ import annotations

import re

PAST_2G, AFTER_DENSE = "_past_2g", "_after_dense"
"""`fuzz` names a program round one call after that call, with one of these endings."""
FOREACH = "_foreach_"

_HOMES = re.compile(r"^(torch\.)?(nn\.functional\.|Tensor\.|_C\._nn\.|(ops\.)?aten(\.|::)|F\.)?")
_PACKAGES = ("linalg", "special", "fft")
_FORMS = re.compile(rf"^_+|^({'|'.join(_PACKAGES)})_|_with_indices|{PAST_2G}|_ex$|_+$")
_REFLECTED = re.compile(r"^[ir](?=(add|sub|mul|truediv|floordiv|mod|pow)$)")
_RANKS = re.compile(rf"[123]d|_with_indices|{PAST_2G}|{AFTER_DENSE}|_ex$|_$|^(linalg|special)\.")


def split(operator: str) -> tuple[str, str]:
    """Its namespace, which is `torch` for a function, and its name without the overload."""
    if "::" in operator:
        namespace, _, name = operator.partition("::")
        return namespace, name.partition(".")[0]
    first, *rest = operator.split(".")
    if rest and first not in ("torch", "nn", *_PACKAGES):
        return first, rest[0]
    name = public(operator).removesuffix(PAST_2G).removesuffix(AFTER_DENSE)
    return "torch", name.replace(".", "_")


def base(name: str) -> str:
    """Without what marks an in-place or a foreach form."""
    return name if name.endswith("__") else name.removeprefix(FOREACH).rstrip("_")


def public(operator: str) -> str:
    """`conv2d` or `linalg.svd`, however the path to it is written."""
    return _HOMES.sub("", operator)


def without_forms(function: str) -> str:
    return _REFLECTED.sub("", _FORMS.sub("", _FORMS.sub("", function))).lower()


def without_rank(operator: str) -> str:
    return _RANKS.sub("", public(operator))
