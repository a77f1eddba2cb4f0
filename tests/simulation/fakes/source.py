"""A source pod, and the stand-ins for the calls that reach one."""

from types import SimpleNamespace

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.rpc.ports import SOURCE_PORT
from layerline.sources.status import SourceStatus
from simulation.fakes.model import STOP_TOKEN
from simulation.fakes.process import Process, current_process

_STATUS_SECONDS = 3.0


class SourceProcess(Process):
    """Resolves the URI in its pod's arguments at once. The model's URL is this pod's address."""

    def __init__(self, cluster, pod):
        super().__init__(cluster, pod.name)
        uri = pod.container["args"][-1]
        version = next(version for version in cluster.versions.values() if version.uri == uri)
        self.status = SourceStatus(location=version.location(pod.address), plaintext=False)

    async def terminate(self):
        """Returns at once, since a source has nothing to finish."""


async def ask_source(pod, headers=None):
    """Stands in for the operator's request for a source's status."""
    caller = current_process.get()
    try:
        return await caller.cluster.network.call(
            caller, pod.address(SOURCE_PORT), lambda source, reply: reply(source.status), _STATUS_SECONDS
        )
    except LayerlineError:
        return None


def read_from_source(reader, location):
    """Returns the model's version, or raises if the source pod that the location names cannot give it."""
    cluster = reader.cluster
    source = cluster.network.hosts[location.url]
    if location.content in cluster.offline or not source.alive or source.silent:
        raise LayerlineError(SOURCE_UNAVAILABLE, "the source does not answer")
    return cluster.versions[location.content]


def open_model(location):
    """Stands in for the coordinator's reading of a model's header."""
    version = read_from_source(current_process.get(), location)
    if version.flaw == "unsupported":
        raise LayerlineError("UnsupportedModel", "its architecture is unknown")
    return SimpleNamespace(
        name=location.name,
        revision=location.revision,
        profile=version.profile,
        tokenizer=SimpleNamespace(stop_ids={STOP_TOKEN}),
        sampling_defaults={},
    )
