"""The last state of each card and port, from which the next reading gets its rates of errors."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from rlperf_core.files import write_atomically
from rlperf_core.home import Home
from rlperf_core.records.health import CardState
from rlperf_core.records.ports import PortReading

TOPIC = "health"


class Roll(BaseModel):
    """The cards that this host has shown since it booted: their names, by bus id."""

    boot: str | None = None
    cards: dict[str, str] = {}


def last_readings(home: Home, states: Sequence[CardState]) -> list[CardState]:
    """The stored readings of these cards. Each state takes over what its card's reading knows."""
    found = []
    for state in states:
        if not state.uuid:
            continue
        with suppress(OSError, ValueError):
            found.append(CardState.model_validate_json(home.note(TOPIC, state.uuid).read_bytes()))
            if found[-1].boot == state.boot:
                state.continue_from(found[-1])
    return found


def keep_readings(home: Home, states: Sequence[CardState]) -> None:
    """Raises OSError where the home takes no writes."""
    for state in states:
        if state.uuid:
            write_atomically(home.note(TOPIC, state.uuid), state.model_dump_json())


def _ports_file(home: Home) -> Path:
    return home.note(TOPIC, f"ports of {os.uname().nodename}")


def last_ports(home: Home) -> PortReading | None:
    with suppress(OSError, ValueError):
        return PortReading.model_validate_json(_ports_file(home).read_bytes())
    return None


def keep_ports(home: Home, reading: PortReading) -> None:
    write_atomically(_ports_file(home), reading.model_dump_json())


def why_not_stored(home: Home, error: OSError) -> str:
    return (
        f"The state of the cards and ports was not stored in {home.root / TOPIC} "
        f"({error.strerror}), so the next reading cannot tell what is new. Give that folder to "
        "this user, or pick another home with --home or RLPERF_HOME."
    )


def last_roll(home: Home) -> Roll:
    with suppress(OSError, ValueError):
        return Roll.model_validate_json(home.note(TOPIC, os.uname().nodename).read_bytes())
    return Roll()


def keep_roll(home: Home, roll: Roll) -> None:
    write_atomically(home.note(TOPIC, os.uname().nodename), roll.model_dump_json())
