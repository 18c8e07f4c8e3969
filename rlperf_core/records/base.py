from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """Stored data. Fields that a later release added survive being read and written back."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
