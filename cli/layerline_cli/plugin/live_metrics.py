"""Reads what changes too fast for the status from the coordinators' metrics, which need no key."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import httpx
from prometheus_client.parser import text_string_to_metric_families

from layerline.errors import LayerlineError
from layerline.rpc.ports import HTTP_PORT
from layerline_cli.plugin.kubectl import Kubectl

_AT_ONCE = 8
_SCRAPE_SECONDS = 5.0

_Samples = dict[str, dict[str, float]]  # The keys are the metric, and then the shard or "".


@dataclass(frozen=True)
class Load:
    """One replica's sequences, its use of the KV pool, and its shards' memory and step times."""

    running: int
    waiting: int
    kv_used: float
    memory: dict[str, float] = field(default_factory=dict)  # This and the rest are keyed by shard.
    memory_limits: dict[str, float] = field(default_factory=dict)
    step_seconds: dict[str, float] = field(default_factory=dict)


class LoadScraper:
    """Keeps a forwarded port to each coordinator that it is asked about."""

    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl
        self._http = httpx.Client(trust_env=False, timeout=_SCRAPE_SECONDS)
        self._forwards: dict[str, ExitStack] = {}
        self._urls: dict[str, str] = {}
        self._last: dict[str, tuple[_Samples, Load]] = {}

    def read(self, pods: Collection[str]) -> dict[str, Load | str]:
        """Returns each pod's load, or else the reason why that is unknown."""
        for pod in self._forwards.keys() - set(pods):
            self._drop(pod)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return dict(zip(pods, pool.map(self._read, pods), strict=True))

    def close(self) -> None:
        self.read(())
        self._http.close()

    def _read(self, pod: str) -> Load | str:
        try:
            if pod not in self._forwards:
                forward = self._forwards[pod] = ExitStack()
                self._urls[pod] = forward.enter_context(self._kubectl.forwarded(f"pod/{pod}", HTTP_PORT))
            samples = parse(self._http.get(f"{self._urls[pod]}/metrics").raise_for_status().text)
        except (LayerlineError, httpx.HTTPError, ValueError) as error:
            self._drop(pod)
            return str(error) if isinstance(error, LayerlineError) else f"{pod} gives no metrics"
        self._last[pod] = samples, load_of(samples, self._last.get(pod))
        return self._last[pod][1]

    def _drop(self, pod: str) -> None:
        self._forwards.pop(pod).close()
        self._urls.pop(pod, None)
        self._last.pop(pod, None)


def parse(metrics: str) -> _Samples:
    samples: _Samples = {}
    for family in text_string_to_metric_families(metrics):
        samples[family.name] = {sample.labels.get("shard", ""): sample.value for sample in family.samples}
    return samples


def load_of(samples: _Samples, last: tuple[_Samples, Load] | None = None) -> Load:
    """Computes the load. Steps are timed since `last`, or since the pipeline changed if that is later."""

    def of(name: str, among: _Samples = samples) -> dict[str, float]:
        return among.get(f"layerline_{name}", {})

    earlier, step_seconds = (last[0], dict(last[1].step_seconds)) if last else ({}, {})
    restarted = any(
        steps < of("shard_steps", earlier).get(name, 0) for name, steps in of("shard_steps").items()
    )
    if restarted or of("shard_layers", earlier) != of("shard_layers"):
        earlier, step_seconds = {}, {}
    for name in of("shard_steps"):
        steps, seconds = (
            of(m)[name] - of(m, earlier).get(name, 0) for m in ("shard_steps", "shard_busy_seconds")
        )
        if steps:
            step_seconds[name] = seconds / steps
    return Load(
        running=int(of("answers_running").get("", 0)),
        waiting=int(of("answers_waiting").get("", 0)),
        kv_used=of("kv_used_ratio").get("", 0.0),
        memory=of("shard_memory_bytes"),
        memory_limits=of("shard_memory_limit_bytes"),
        step_seconds=step_seconds,
    )
