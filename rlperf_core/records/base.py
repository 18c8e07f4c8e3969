from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict


class Model(BaseModel):
    """Stored data. Fields that a later release added survive being read and written back."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


def _in_utc(when: datetime) -> datetime:
    if not 1 < when.year < 9999:
        raise ValueError("the year is out of range")
    return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)


When = Annotated[datetime, AfterValidator(_in_utc)]  # One with no zone is read as UTC.
