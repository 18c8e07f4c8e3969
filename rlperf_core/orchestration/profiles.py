"""Which server the user's Prefect settings name. As a program, it prints the address."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from rlperf_core.errors import UsageError
from rlperf_core.processes import python_module

_VARIABLE = "PREFECT_API_URL"


def _may_name_one() -> bool:
    """Asking Prefect takes a second, and most people have none of its files."""
    folder = os.environ.get("PREFECT_HOME") or "~/.prefect"
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or f"{folder}/profiles.toml"
    for name in (profiles, ".env", "prefect.toml", "pyproject.toml"):
        with suppress(OSError, RuntimeError):
            text = Path(name).expanduser().read_bytes().lower()
            if re.search(rb"(url|profiles_path)\W*=", text) and b"prefect" in text + os.fsencode(
                name
            ):
                return True
    return False


def configured_url() -> str | None:
    """In another process, because Prefect reads its settings once, and ours are not yet set."""
    if _VARIABLE in os.environ or not _may_name_one():
        return os.environ.get(_VARIABLE) or None
    asked = subprocess.run(python_module(__name__), capture_output=True, text=True, check=False)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"Prefect cannot read its settings ({cause}). Try `prefect config view`.")
    return asked.stdout.rstrip("\n").rpartition("\n")[2].removeprefix("url=") or None


if __name__ == "__main__":
    from prefect.settings import get_current_settings

    print(f"url={get_current_settings().api.url or ''}")
