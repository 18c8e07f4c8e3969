"""Keeps libraries from calling home, and secrets out of what rlperf stores."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from rlperf_core import environ, masking
from rlperf_core.masking import is_secret_name as is_secret_name

_OPT_OUTS = {
    "DO_NOT_TRACK": "true",  # MLflow ignores "1".
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Masking shorter values wherever they occur, such as "true" or "1", would mangle unrelated text.
_SHORTEST_SECRET = 8


def opt_out_of_telemetry() -> None:
    """Must run before Prefect or MLflow is imported. The user's own settings win."""
    environ.default(**_OPT_OUTS)


def _given_secrets(words: Sequence[Any]) -> Iterator[tuple[int, str]]:
    """In a command's words a value is whole, whatever spaces and quotes it holds."""
    for at, word in enumerate(words):
        # A command's line may be continued with a backslash, which leaves a word of its own.
        before = next(
            (str(w).strip() for w in reversed(words[max(0, at - 3) : at]) if str(w).strip()), ""
        )
        name, _, value = str(word).partition("=")
        if re.fullmatch(r"--?[\w.-]+", before) and masking.is_secret(before, str(word)):
            yield at, str(word)
        elif re.fullmatch(r"--[\w.-]+", name) and masking.is_secret(name, value):
            yield at, value


def secrets_in(values: Any) -> Iterator[str]:
    """Those in parameters, variables or commands. A program may print them under no name."""
    if isinstance(values, Mapping):
        for name, value in values.items():
            named = (text for text in _texts_in(name, value) if masking.is_secret(str(name), text))
            yield from filter(_stands_out, named)
            yield from secrets_in(value)
    elif isinstance(values, list | tuple):
        yield from filter(_stands_out, (value for _, value in _given_secrets(values)))
        for value in (*values, " ".join(map(str, values))):  # As in `wandb login KEY`.
            yield from secrets_in(value)
    elif isinstance(values, str):
        for found in (values[start:end] for start, end in masking.spans(values)):
            # Of a URL's login, the password alone. It is often a word, such as "postgres".
            parts = (found, found.partition(":")[2], found.rpartition(" ")[2])
            yield from (part for part in parts if masking.looks_random(part) or len(part) >= 12)


def _texts_in(name: object, value: Any) -> Iterator[str]:
    """All that stands under a name. Of a table, only what looks like a secret."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        yield from (text for inner in value for text in _texts_in(name, inner))
    elif isinstance(value, Mapping) and "kind" not in value:  # Not a [custom] table.
        yield from filter(masking.looks_random, _texts_in(name, list(value.values())))


def _stands_out(value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET or masking.looks_random(value)


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Mask what looks like a secret, the `known` ones, and those in the environment."""
    text = _COLOUR.sub("", text)
    places = list(masking.spans(text))
    for value in {*known, *secrets_in(os.environ)}:
        for spelt in {value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}:
            places += (found.span() for found in re.finditer(re.escape(spelt), text))
    parts, done = [], -1
    for start, end in sorted(places):
        if start > done:
            parts += [text[max(done, 0) : start], "***"]
        done = max(done, end)
    return "".join([*parts, text[max(done, 0) :]])


def redact_within(value: Any, known: Sequence[str] | None = None) -> Any:
    """`redact` for parameters and settings. A list is read as a command's words."""
    known = list(secrets_in(value)) if known is None else known
    if isinstance(value, dict):
        return {
            key: "***"
            if isinstance(inner, str | int) and masking.is_secret(str(key), str(inner))
            else redact_within(inner, known)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        words = list(value)
        for at, secret in _given_secrets(value):
            words[at] = str(words[at]).removesuffix(secret) + "***"
        return [redact_within(word, known) for word in words]
    return redact(value, known) if isinstance(value, str) else value
