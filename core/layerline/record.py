"""The base of all data that the parts exchange or store."""

import uuid
from pathlib import Path

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, and blind to unknown fields so that a newer peer may add some."""

    model_config = ConfigDict(frozen=True, extra="ignore")


def save_record(path: Path, record: Record) -> None:
    """Replaces the file in one step, so that a process that is killed leaves the old record or the new."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")  # Another process may be at it too.
    partial.write_text(record.model_dump_json())
    partial.replace(path)
