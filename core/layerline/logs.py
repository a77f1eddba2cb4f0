"""Sets up the log of a long-running process, as text or as JSON lines."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]


class _JsonFormatter(logging.Formatter):
    """Formats each record as one line of JSON, with some fields that are the same in every line."""

    def __init__(self, constants: dict[str, str]) -> None:
        super().__init__()
        self._constants = constants

    def format(self, record: logging.LogRecord) -> str:
        line = self._constants | {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(style: LogFormat, **constants: str) -> None:
    """Sends the log to stderr. Every line has `constants`, to tell apart processes that share a log."""
    marks = "".join(f"{value} " for value in constants.values())
    text = logging.Formatter(f"%(asctime)s %(levelname)s {marks}%(name)s: %(message)s")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(constants) if style == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
