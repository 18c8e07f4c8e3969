"""Variables that rlperf sets for its own libraries, and that a user's command must not see."""

import json
import os

# It holds what they were before. As a variable, it reaches the flows that `rlperf serve` starts.
_REPLACED = "RLPERF_REPLACED"


def override(**values: str) -> None:
    before = {name: os.environ.get(name) for name in values}
    before |= json.loads(os.environ.get(_REPLACED, "{}"))
    os.environ.update(values, **{_REPLACED: json.dumps(before)})


def default(**values: str) -> None:
    override(**{name: value for name, value in values.items() if name not in os.environ})


def of_the_user() -> dict[str, str]:
    restored = {**os.environ, **json.loads(os.environ.get(_REPLACED, "{}")), _REPLACED: None}
    return {name: value for name, value in restored.items() if value is not None}
