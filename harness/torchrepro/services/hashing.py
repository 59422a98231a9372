"""Short names for values, for use in file names."""

import hashlib
import json


def digest(value: object) -> str:
    """Users' cached environments are named by it, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
