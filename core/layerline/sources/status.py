"""What a source says of its work."""

from collections.abc import Callable
from typing import Literal

from layerline.errors import Problem
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.shard_state import Progress
from layerline.record import Record

Activity = Literal["Resolving", "Downloading", "Converting", "Hashing"]
OnProgress = Callable[[Activity, int, int], None]
STATUS_PATH = "/status"
# With "yes" or "no", an operator that asks for the status tells the source whether to answer plain HTTP too.
PLAINTEXT_HEADER = "Layerline-Admit-Plaintext"


class SourceStatus(Record):
    """Done when it has a `location`; failed, for now, when it has a `problem`."""

    activity: Activity = "Resolving"
    progress: Progress = Progress()
    location: ModelLocation | None = None
    problem: Problem | None = None
    plaintext: bool = True  # whether it answers a caller that shows no certificate
    certificates: str = ""  # the fingerprint of those that it has now
