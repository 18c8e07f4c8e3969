"""Each card's last state, from which the next reading gets its rates of errors."""

import os
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel

from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.health import CardState

_TOPIC = "health"


class Roll(BaseModel):
    """The cards that this host has shown since it booted: their names, by bus id."""

    boot: str | None = None
    cards: dict[str, str] = {}


def last_readings(home: Home, states: Sequence[CardState]) -> list[CardState]:
    found = []
    for uuid in filter(None, (state.uuid for state in states)):
        with suppress(OSError, ValueError):
            found.append(CardState.model_validate_json(home.note(_TOPIC, uuid).read_bytes()))
    return found


def keep_readings(home: Home, states: Sequence[CardState], earlier: Sequence[CardState]) -> None:
    """Raises OSError where the home takes no writes."""
    for state in states:
        same = [old for old in earlier if (old.uuid, old.boot) == (state.uuid, state.boot)]
        counts = [state.nvlinks_up, *(old.most_nvlinks_up for old in same)]
        state.most_nvlinks_up = max(filter(None, counts), default=None)
    for state in states:
        if state.uuid and not state.problem:
            write_atomically(home.note(_TOPIC, state.uuid), state.model_dump_json())


def last_roll(home: Home) -> Roll:
    with suppress(OSError, ValueError):
        return Roll.model_validate_json(home.note(_TOPIC, os.uname().nodename).read_bytes())
    return Roll()


def keep_roll(home: Home, roll: Roll) -> None:
    write_atomically(home.note(_TOPIC, os.uname().nodename), roll.model_dump_json())
