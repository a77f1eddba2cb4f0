"""The base class of all data that the processes exchange or store."""

import uuid
from pathlib import Path

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable data that ignores unknown fields, so that a newer peer may add some.

    A renamed field therefore loses its stored value without any error.
    """

    model_config = ConfigDict(frozen=True, extra="ignore")


def save_record(path: Path, record: Record) -> None:
    """Replaces the file in one step, so that a process that is killed leaves the old record or the new."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")  # Other processes may write too.
    partial.write_text(record.model_dump_json())
    partial.replace(path)
