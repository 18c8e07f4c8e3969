from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict


class Model(BaseModel):
    """Stored data. Fields that a later release added survive being read and written back."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class Shown(Model):
    """What the Python API returns. It prints through the reports that api.py supplies."""

    in_brief: ClassVar[Callable[[Any], str]] = Model.__str__
    in_a_notebook: ClassVar[Callable[[Any], str | None]] = lambda _: None

    def __str__(self) -> str:
        return type(self).in_brief(self)

    __repr__ = __str__

    def _repr_markdown_(self) -> str | None:
        return type(self).in_a_notebook(self)


def _in_utc(when: datetime) -> datetime:
    if not 1 < when.year < 9999:
        raise ValueError("the year is out of range")
    return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)


When = Annotated[datetime, AfterValidator(_in_utc)]  # One with no zone is read as UTC.
