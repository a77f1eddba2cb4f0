"""The base of all data that the parts exchange or store."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, and blind to unknown fields so that a newer peer may add some."""

    model_config = ConfigDict(frozen=True, extra="ignore")
