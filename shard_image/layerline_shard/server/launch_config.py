"""The settings that a shard's process starts with."""

from pathlib import Path

from layerline.logs import LogFormat
from layerline.protocol.shard_state import BackendName
from layerline.record import Record
from layerline_shard.distributed.pod_mailboxes import PodMailboxes


class LaunchConfig(Record):
    """The flags of one process of a shard. A device worker gets a copy with its own device and port."""

    host: str
    port: int
    device: str = "cpu"
    backend: BackendName | None = None
    cache: bool = False
    cache_dir: Path | None = None
    cache_size: str | None = None
    cache_keep_free: int = 5
    tls_dir: Path | None = None
    log_format: LogFormat = "text"
    mailboxes: PodMailboxes | None = None  # if it shares a pod, or local mode's machine, with other workers
