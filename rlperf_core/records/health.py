"""What cards say of their own state. None always means that a card did not say."""

from rlperf_core.records.base import Model, When

# NVML's reasons for holding the clocks back.
SLOWDOWNS = {
    "idle": 0x01,
    "set": 0x02,
    "power cap": 0x04,
    "hardware": 0x08,
    "warm": 0x20,
    "hot": 0x40,
    "brake": 0x80,
    "other": 0x110,  # Sync boost, or a display's clock.
}


class Xid(Model):
    code: int
    minutes_ago: float | None = None  # None for one that NVML announced during the run.


class Fabric(Model):
    state: int
    status: int
    health: int = 0


class CardState(Model):
    index: int
    uuid: str | None = None
    at: When
    boot: str | None = None  # Counters start again with each.
    problem: str | None = None  # It is lost, or needs a reset.
    corrected: int | None = None
    uncorrected: int | None = None
    remapped_rows: int | None = None  # For uncorrectable errors.
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    recovery_action: int | None = None
    xids: list[Xid] | None = None  # From the kernel's log.
    announced: list[int] = []  # Xids that NVML gave during a run.
    nvlinks: int | None = None
    nvlinks_up: int | None = None
    most_nvlinks_up: int | None = None  # In any reading since the boot.
    nvlinks_to_switch: bool | None = None
    nvlink_errors: dict[str, int] = {}
    nvlink_error_ratio: float | None = None  # NVLink 5: wrong bits after correction.
    fabric: Fabric | None = None
    replays: int | None = None
    slowdowns: int | None = None  # The reasons that every one of several readings gave.
    temperature_c: float | None = None


class Checkup(Model):
    """The cards that a run uses."""

    previous: list[CardState] = []  # As they were last stored, before the run.
    start: list[CardState] = []
    end: list[CardState] = []
    problem: str | None = None  # Why they could not be read.
