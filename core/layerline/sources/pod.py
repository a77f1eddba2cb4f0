"""The source pod: resolves one model, serves it, and reports failure instead of crashing."""

import logging
import signal
import sys
import threading
import time
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.sources.resolve import resolve
from layerline.sources.server import SourceServer
from layerline.sources.status import Activity, SourceStatus
from layerline.sources.uri import parse_uri
from layerline.states import Progress

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS = 5.0
_LAST_RETRY_SECONDS = 120.0


def run_source(
    uri: str, host: str, port: int, *, pinned: str | None, endpoint: str | None, claim_root: Path | None
) -> None:
    # As a container's first process it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = SourceServer(host, port)

    def report(activity: Activity, done: int, total: int) -> None:
        server.pending = SourceStatus(activity=activity, progress=Progress(done=done, total=total))

    delay = _FIRST_RETRY_SECONDS
    while server.model is None:
        try:
            server.model = resolve(
                parse_uri(uri), report, pinned=pinned, endpoint=endpoint, claim_root=claim_root
            )
        except LayerlineError as error:
            # The file may yet be copied in, or the hub come back.
            log.error("%s", error)
            server.pending = SourceStatus(problem=error.problem)
            time.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
    log.info("serving %s at revision %s", server.model.name, server.model.revision)
    threading.Event().wait()
