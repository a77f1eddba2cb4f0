"""The users of a simulated cluster, who check every token that they get."""

import asyncio
import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import NamedTuple

from layerline.errors import MODEL_REPLACED, UNREACHABLE, LayerlineError
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from simulation.clock import now
from simulation.fakes import model
from simulation.fakes.coordinator import ConnectionLost

# Each client takes one of these. The scheduler sees the first two as the choices of one request.
_IDENTITIES = [{"request_id": 1}, {"request_id": 1}, {"client": "b"}, {"client": "b", "cache_salt": "x"}, {}]
_RETRY_SECONDS = 0.5


class FirstToken(NamedTuple):
    """When a request was sent, when its first token came, and from which version of the model."""

    sent_at: float
    received_at: float
    version: model.ModelVersion


@dataclass
class _Request:
    """One request, with the output that its client has had so far."""

    prompt: list
    max_tokens: int
    seed: int
    hang_up_after: int | None
    identity: dict
    sent_at: float = field(default_factory=now)
    last_token_at: float | None = None
    version: model.ModelVersion | None = None
    output: list = field(default_factory=list)


class Clients:
    """Sends requests through the Service. A wrong token, an error or a needless cut fails the run."""

    def __init__(self, cluster):
        self.first_tokens = []
        self.num_tokens = self.num_refused_connections = 0
        self.longest_gap = 0.0  # It is in seconds, between two tokens of one request.
        self._cluster = cluster
        self._tasks, self._running = [], False
        self._first_pages = Counter()  # It counts how often each key and salt has sent each first page.

    @property
    def last_version(self):
        """The version of the model that began the latest completion."""
        return self.first_tokens[-1].version

    def start(self, count, max_length=45):
        """Starts clients that send random requests one after another.

        Many prompts begin alike. Some go on from the client's last completion, where a checkpoint was left.
        """

        async def run(rng, identity):
            history = []
            while self._running:
                prompt = rng.choices(range(model.VOCABULARY), k=rng.randint(1, max_length))
                shared = rng.choice([0, len(prompt), rng.randint(0, len(prompt))])
                prompt[:shared] = rng.choice(prefixes)[:shared]
                if len(prompt) % 3 == 0 and len(history) < max_length:
                    prompt = (history + prompt)[:max_length]
                hang_up_after = rng.randrange(10) if rng.random() < 0.2 else None
                max_tokens, seed = rng.randint(1, max_length), rng.getrandbits(60)
                history = prompt + await self.complete(prompt, max_tokens, seed, hang_up_after, **identity)
                await asyncio.sleep(rng.expovariate(2))

        prefixes = [range(first, first + max_length) for first in (1, 2)]
        self._running = True
        for _, identity in zip(range(count), cycle(_IDENTITIES)):
            rng = random.Random(self._cluster.random.random())
            self._tasks.append(self._cluster.spawn(run(rng, identity)))

    async def stop(self):
        """Waits until the requests that have been sent are finished."""
        self._running = False
        await self._cluster.until(lambda: all(task.done() for task in self._tasks), "finishes every request")

    async def complete(self, prompt, max_tokens, seed=0, hang_up_after=None, **identity):
        """Sends one request and returns its checked output. After a lost connection it asks for the rest."""
        request = _Request(prompt, max_tokens, seed, hang_up_after, identity)
        while True:
            if not (endpoints := self._endpoints()):
                self.num_refused_connections += 1
            else:
                try:
                    process = self._cluster.random.choice(endpoints).process
                    await process.serve_request(partial(self._generate, request))
                    return request.output
                except ConnectionLost as lost:
                    assert lost.pod.faulted, f"a stream is cut by the exit of {lost.pod.name}"
            await asyncio.sleep(_RETRY_SECONDS)

    def _endpoints(self):
        """Returns the ready coordinators. As with kube-proxy, terminating ones are the last resort."""
        ready = [pod for pod in self._cluster.pods("coordinator") if pod.ready and pod.running]
        return [pod for pod in ready if not pod.leaving] or ready

    async def _generate(self, request, process):
        """Starts again on a new revision if it has had no token yet, as `Completion` does."""
        coordinator = process.coordinator
        while True:
            served, num_tokens = coordinator.served, len(request.output)
            try:
                return await self._stream(request, coordinator)
            except LayerlineError as error:
                if error.reason == UNREACHABLE and coordinator.successor:
                    raise ConnectionLost(self._cluster.network.hosts[coordinator.successor].pod) from None
                begun = len(request.output) > num_tokens
                if error.reason != MODEL_REPLACED or begun or coordinator.served is served:
                    raise

    async def _stream(self, request, coordinator):
        revision = coordinator.served.model.revision
        version = self._cluster.version_of(revision)
        if request.version != version:
            request.version, request.output = version, []
        output, finished = request.output, False
        expected = model.expected_output(version, request.prompt, request.seed, request.max_tokens)
        generation = Generation(
            revision=revision,
            tokens=request.prompt + output,
            max_tokens=request.max_tokens - len(output),
            sampling=Sampling(seed=request.seed),
            **request.identity,
        )
        scope = generation.client, generation.cache_salt
        first_page = *scope, *(request.prompt + expected)[:PAGE_TOKENS]
        self._first_pages[first_page] += 1
        with closing(coordinator.submit(generation)) as handle:
            while not finished and len(output) != request.hang_up_after:
                if token := await handle.next():
                    output.append(token.id)
                    assert output == expected[: len(output)], "a token is wrong, lost or repeated"
                    assert not token.cached or self._first_pages[first_page] > 1, (
                        "a page of another key or salt is used"
                    )
                    finished = bool(token.finish_reason)
                    self._note_token(request)
            if finished:
                assert output == expected, "a completion ends early"
            else:
                await asyncio.sleep(self._cluster.random.random())  # The client thus leaves in mid-step.

    def _note_token(self, request):
        if request.last_token_at is None:
            self.first_tokens.append(FirstToken(request.sent_at, now(), request.version))
        else:
            self.longest_gap = max(self.longest_gap, now() - request.last_token_at)
        request.last_token_at = now()
        self.num_tokens += 1
