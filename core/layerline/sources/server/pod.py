"""The source pod's process, which resolves one model and serves it. It reports a failure and stays up."""

import logging
import signal
import sys
import time
from dataclasses import replace

from layerline.errors import LayerlineError, Problem
from layerline.protocol.progress import RateMeter
from layerline.rpc import tls
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.http_client.transport import Unavailable
from layerline.sources.options import SourceOptions
from layerline.sources.resolve import ResolvedModel, resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.status import Activity, SourceStatus
from layerline.sources.uri import parse_uri

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS = 5.0
_LAST_RETRY_SECONDS = 120.0
_WATCH_SECONDS = 60.0


def run_source(uri: str, host: str, port: int, options: SourceOptions) -> None:
    """Serves the status at once and the model when it is resolved, until the process is terminated."""
    # As a container's first process it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = SourceServer(host, port, certificates=tls.source())
    model = _resolve_with_retries(uri, options, server)
    server.model, server.pending = model, SourceStatus()
    log.info("serving %s at revision %s", model.name, model.content)
    while True:
        time.sleep(_WATCH_SECONDS)
        server.model, problem = refreshed(uri, options, server.model)
        server.pending = SourceStatus(problem=problem)


def refreshed(uri: str, options: SourceOptions, model: ResolvedModel) -> tuple[ResolvedModel, Problem | None]:
    """Returns the model with any problem at its origin. Files that are gone are looked for again.

    A hub has the same bytes under a new commit once a repository's history has been squashed.
    """
    problem = origin_problem(model)
    if not problem or problem.reason != "ModelNotFound":
        return model, problem
    content, digest = model.pin
    try:
        return resolve(
            parse_uri(uri), lambda *_: None, replace(options, pinned=content, pinned_digest=digest)
        ), None
    except LayerlineError as error:
        return model, error.problem if error.reason == "ModelChanged" else problem


def origin_problem(model: ResolvedModel) -> Problem | None:
    """Checks the origin, so that a changed file or an expired key shows before a shard needs a tensor.

    An outage that waiting may cure is not reported.
    """
    try:
        for file in model.all_files:
            if isinstance(file, RemoteFile):
                file.check()
    except Unavailable:
        return None
    except LayerlineError as error:
        return error.problem
    return None


def _resolve_with_retries(uri: str, options: SourceOptions, server: SourceServer) -> ResolvedModel:
    """Tries until the model resolves, and shows the progress or the last failure in the server's status."""

    meter = RateMeter()

    def report(activity: Activity, done: int, total: int) -> None:
        server.pending = SourceStatus(activity=activity, progress=meter.measure(done, total, activity))

    delay = _FIRST_RETRY_SECONDS
    while True:
        began = time.monotonic()
        try:
            return resolve(parse_uri(uri), report, options)
        except LayerlineError as error:
            # The file may yet be copied in, or the origin come back.
            log.error("%s", error)
            server.pending = SourceStatus(problem=error.problem)
            # A file with the wrong digest is downloaded at each try, so wait longer to spare the origin.
            wasted = time.monotonic() - began if error.reason == "DigestMismatch" else 0
            time.sleep(max(delay, 10 * wasted))
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
