"""A message travels as one line of JSON, whose `type` is the name of its class."""

import dataclasses
import json
from typing import Any

from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages import endings, fuzzing, outcomes, progress, server, tasks

MESSAGES: dict[str, Any] = {
    name: kind
    for module in (endings, fuzzing, outcomes, progress, server, tasks)
    for name, kind in vars(module).items()
    if dataclasses.is_dataclass(kind)
}


def dumps(message: object) -> bytes:
    return json.dumps({"type": type(message).__name__, **encode(message)}).encode() + b"\n"


def loads(line: bytes) -> Any:
    """Raises `ValueError` for a line that is no message."""
    fields = json.loads(line)
    if not isinstance(fields, dict) or str(fields.get("type")) not in MESSAGES:
        raise ValueError("not a message")
    return decode(MESSAGES[fields["type"]], fields)
