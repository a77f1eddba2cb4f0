"""Runs the real rollout policy over replicas that only pretend to load."""

from layerline.errors import Problem
from layerline.spec.cluster import parse_spec
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.policy import rollout
from layerline_operator.policy.canary_routing import routes
from layerline_operator.state.records import StoredCluster
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER

CONFIG = OperatorConfig("operator:1", "shard:1")
CHECK_FAILED = Problem(reason="CheckFailed", message="it gave no answer")


class RolloutCluster:
    """A resource whose models are known by name, and which starts out serving `a`.

    A model whose name starts with `bad` fails its check, and one that starts with `missing` is not found.
    """

    def __init__(self, replicas=1, **policy):
        self.stored, self.policy, self.replicas = StoredCluster(), policy, replicas
        self.serves = {}  # This has the model that each replica has loaded.
        self.failing = set()  # Each pair is a replica and a model that fails on it.
        self.events = []
        self.edit("a")
        self.settle()

    def edit(self, model=None, replicas=None, **policy):
        self.model = model or self.model
        self.replicas = self.replicas if replicas is None else replicas
        self.policy = {key: value for key, value in (self.policy | policy).items() if value is not None}
        document = {"model": {"uri": f"hf://org/{self.model}"}, "shards": [{"name": "a"}]}
        self.spec = parse_spec(document | {"replicas": self.replicas, "rollout": self.policy})
        self.source = "Broken" if self.model.startswith("missing") else "Pinned"
        template = build_replica_template(CLUSTER, self.spec, CONFIG, rollout.templates_to_reuse(self.stored))
        self._store(rollout.begin(self.stored, self.spec, template, "t"))
        return self

    def promote(self):
        return self.edit(canary=self.policy["canary"] | {"promoted": self.stored.rollout.number})

    @property
    def strategy(self):
        return rollout.current_strategy(self.stored, self.spec, self.source)

    @property
    def models(self):
        """What each replica that stays is to serve."""
        return [self.model_of(state) for state in self.stored.replicas.values() if not state.retiring]

    @property
    def available(self):
        return sum(state.arrived and not state.retiring for state in self.stored.replicas.values())

    @property
    def routes(self):
        return routes(self.stored, self.spec, {index: f"r{index}" for index in self.serves})

    def model_of(self, state):
        return self.stored.blueprints[state.blueprint].choices["model"]["uri"].removeprefix("hf://org/")

    def step(self, slow=()):
        """Runs one reconcile, in which every replica but the `slow` ones gets as far as it can."""
        observations = {i: self._observe(i, state, i in slow) for i, state in self.stored.replicas.items()}
        self._store(rollout.advance(self.stored, self.spec, self.source, observations, "t"))
        return self

    def settle(self):
        for _ in range(100):
            before = self.stored
            if self.step().stored == before:
                return self
        raise AssertionError("it never comes to rest")

    def _observe(self, index, state, slow):
        model, strategy = self.model_of(state), self.strategy
        if state.retiring and not slow:
            self.serves.pop(index, None)
            return rollout.RolloutObservation(gone=True)
        moves = not (slow or state.retiring or (strategy.frozen and state.blueprint != strategy.baseline))
        fails = moves and (model.startswith("bad") or (index, model) in self.failing)
        if moves and not fails:
            self.serves[index] = model
        there = self.serves.get(index) == model
        return rollout.RolloutObservation(index in self.serves, there, there, CHECK_FAILED if fails else None)

    def _store(self, stored):
        self.events += [event.reason for event in rollout.transition_events(self.stored, stored)]
        self.stored = stored
