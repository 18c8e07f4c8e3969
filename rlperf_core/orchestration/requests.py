"""What may be asked of a machine from outside. None of it can name a command or a path."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rlperf_core.config.settings import Profile, split_at_commas

EVENT = "rlperf.rerun.requested"
RESULT_ARTIFACT = "rlperf-result"
# The exit code for each state that a requested run can end in. Any other state is an error.
STATE_CODES = {"Completed": 0, "Warning": 0, "Regression": 1, "Rejected": 2}

MAX_REASON = 500

Reason = Annotated[str, Field(min_length=1, max_length=MAX_REASON)]


def _is_a_glob(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_.*?\[\]!-]{1,80}", text):
        raise ValueError("not a benchmark's name or a glob, such as cpu or gpu*")
    return text


Glob = Annotated[str, AfterValidator(_is_a_glob)]


class Request(BaseModel):
    """The payload of an event. With no profile, the machine's `serve.rerun_profile` applies."""

    model_config = ConfigDict(extra="forbid")

    reason: Reason = "requested"
    profile: Profile | None = None
    only: Annotated[list[Glob], BeforeValidator(split_at_commas)] = Field([], max_length=50)


def resource_id(machine: str) -> str:
    """To a trigger, a star at the end would stand for other machines too."""
    return f"rlperf.machine.{machine}" + "." * machine.endswith("*")


def run_name(machine: str, profile: str, reason: str) -> str:
    return f"{machine} {profile}: {reason}"[:200]
