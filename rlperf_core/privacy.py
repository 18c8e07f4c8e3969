"""Keeps libraries from calling home, and secrets out of what rlperf stores."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rlperf_core import environ

_OPT_OUTS = {
    "DO_NOT_TRACK": "true",  # MLflow ignores "1".
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
_SECRET_WORD = r"token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key|auth[_-]string"
_SECRET_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s\"]+@")
_SECRET_OPTION = re.compile(
    rf"((?:{_SECRET_WORD})=|--[\w-]{{0,40}}(?:{_SECRET_WORD}) )[^\s&\"']+", re.I
)
# Masking shorter values, such as "true" or "1", would mangle unrelated text.
_SHORTEST_SECRET = 8


def opt_out_of_telemetry() -> None:
    """Must run before Prefect or MLflow is imported. The user's own settings win."""
    environ.default(**_OPT_OUTS)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from secrets_in(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and is_secret_name(name):
            yield value


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Mask logins in URLs, secret options, and the values of secret environment variables."""
    for value in (*known, *secrets_in(os.environ)):
        text = text.replace(value, "***")
    return _SECRET_OPTION.sub(r"\1***", _URL_LOGIN.sub("***@", text))


def redact_within(value: Any) -> Any:
    """`redact` for parameters and settings. A list is read as a command's words."""
    if isinstance(value, dict):
        return {
            key: "***" if isinstance(inner, str) and is_secret_name(key) else redact_within(inner)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        joined = " ".join(map(str, value))
        return value if redact(joined) == joined else redact(joined)
    return redact(value) if isinstance(value, str) else value
