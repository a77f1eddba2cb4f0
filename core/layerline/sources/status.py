"""The status that a source reports to the operator, and the header that comes with the request for it."""

from collections.abc import Callable
from typing import Literal

from layerline.errors import Problem
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.progress import Progress
from layerline.record import Record

Activity = Literal["Resolving", "Downloading", "Converting", "Hashing"]
OnProgress = Callable[[Activity, int, int], None]
STATUS_PATH = "/status"
# With "yes" or "no", an operator that asks for the status tells the source whether to admit plain HTTP too.
PLAINTEXT_HEADER = "Layerline-Admit-Plaintext"


class SourceStatus(Record):
    """How far a source is with its model.

    It is ready when it has a `location`, and has failed for now when it has a `problem`.
    """

    activity: Activity = "Resolving"
    progress: Progress = Progress()
    location: ModelLocation | None = None
    stated_digest: str = ""  # lets a later source find the same bytes, as its `pinned_digest`
    problem: Problem | None = None
    plaintext: bool = True  # whether it serves a client that has no certificate
    certificates: str = ""  # the fingerprint of the certificates that it uses now
