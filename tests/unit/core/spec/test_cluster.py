"""Parsing a spec, and turning it into the same settings that local mode's flags give."""

import re
from pathlib import Path

import pytest
import yaml

from layerline.control.desired_state import Rebalancing
from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.directive import Check, EngineOptions, Timeouts, UpgradePolicy
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import LayerRange
from layerline.spec.cluster import parse_spec
from layerline_cli.flags import ApiFlags, LimitFlags, ModelOptionFlags

EXAMPLES = sorted((Path(__file__).parents[4] / "examples").glob("*.yaml"))
MINIMAL = {"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a"}]}


def test_defaults_are_those_of_local_mode():
    spec = parse_spec(MINIMAL)
    assert (spec.planner_limits(), spec.timeouts(), spec.rebalancing()) == (
        Limits(),
        Timeouts(),
        Rebalancing(),
    )
    assert spec.rollout.upgrades() == UpgradePolicy()


def test_the_fields_reach_the_control_loops_settings():
    spec = parse_spec(
        MINIMAL
        | {
            "shards": [{"name": "a", "count": 2, "spares": 1, "layers": {"start": 3, "end": 9}}],
            "limits": {"maxTotalTokens": 1024, "maxStepTokens": 64},
            "cache": {"tokens": 4096},
            "recovery": {"detectionSeconds": 2, "holdSeconds": 30},
            "rebalance": {"enabled": False, "thresholdPercent": 40, "minSamples": 7, "cooldownSeconds": 0},
            "rollout": {
                "drainSeconds": 3,
                "progressDeadlineSeconds": 4,
                "check": {"prompt": "2+2", "expect": "4"},
            },
        }
    )
    assert spec.planner_limits() == Limits(context=1024, cache_tokens=4096, step_tokens=64)
    assert spec.timeouts() == Timeouts(detection_seconds=2, hold_seconds=30)
    assert spec.rebalancing() == Rebalancing(enabled=False, threshold=0.4, min_samples=7, cooldown_seconds=0)
    check = Check(prompt="2+2", expect="4")
    assert spec.rollout.upgrades() == UpgradePolicy(drain_seconds=3, progress_deadline_seconds=4, check=check)
    assert (spec.shards[0].pods, spec.shards[0].pin) == (3, LayerRange(start=3, end=9))


@pytest.mark.parametrize(
    ("limits", "wanted"),
    [
        ({"nvidia.com/gpu": 1}, True),
        ({"amd.com/gpu": "2"}, True),
        ({"nvidia.com/mig-1g.10gb": 1}, True),
        ({"nvidia.com/gpu": 0}, False),
        ({"cpu": 4, "memory": "8Gi"}, False),
    ],
)
def test_limits_say_whether_a_group_wants_a_gpu(limits, wanted):
    spec = parse_spec(MINIMAL | {"shards": [{"name": "a", "resources": {"limits": limits}}]})
    assert spec.shards[0].wants_gpu is wanted


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shards": []}, "spec.shards: "),
        ({"shards": [{"name": "A"}]}, "spec.shards.0.name: "),
        ({"shards": [{"name": "a"}, {"name": "a"}]}, "more than one group of shards is named a"),
        ({"shards": [{"name": "a", "layers": {"start": 2, "end": 2}}]}, "end must be greater than start"),
        ({"shards": [{"name": "a", "count": 48, "spares": 1}]}, "at most 48 pods"),
        ({"replicas": -1}, "spec.replicas: "),
        ({"rollout": {"maxUnavailable": 0}}, "only if maxSurge is at least 1"),
        ({"rollout": {"canary": {"percent": 101}}}, "spec.rollout.canary.percent: "),
        ({"limits": {"maxTotalToken": 5}}, "spec.limits.maxTotalToken: "),
        ({"limits": {"maxTotalTokens": 64}, "cache": {"tokens": 32}}, "cache.tokens must be at least"),
        ({"limits": {"maxBatchTokens": 64}, "cache": {"tokens": 32}}, "at least limits.maxBatchTokens"),
        ({"limits": {"maxInputTokens": 64, "maxTotalTokens": 64}}, "less than maxTotalTokens"),
        ({"limits": {"maxBatchTokens": 63, "maxTotalTokens": 64}}, "at most maxBatchTokens"),
        ({"limits": {"maxBatchSize": 9, "maxConcurrentRequests": 8}}, "at most maxConcurrentRequests"),
        ({"service": {"corsOrigins": ["https://example.com/"]}}, "spec.service.corsOrigins.0: "),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(LayerlineError, match=re.escape(message)) as refusal:
        parse_spec(MINIMAL | fields)
    assert refusal.value.reason == "InvalidSpec"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_survives_the_round_trip(path):
    spec = parse_spec(yaml.safe_load(path.read_text())["spec"])
    assert parse_spec(spec.document()) == spec


def test_the_wire_type_and_thread_counts_reach_the_shards_from_fields_and_flags_alike():
    fields = {"wireType": "q8_0", "prefillThreads": 6, "decodeThreads": 2}
    chosen = {"wire_type": "q8_0", "prefill_threads": 6, "decode_threads": 2}
    spec, flags = parse_spec(MINIMAL | {"runtime": fields}), ModelOptionFlags(**chosen)
    assert spec.model_options() == flags.over() == ModelOptions(wire_type="q8_0")
    assert spec.engine_options() == EngineOptions(**flags.thread_limits)
    assert flags.thread_limits == {"prefill_threads": 6, "decode_threads": 2}


def test_the_api_s_settings_are_the_same_from_fields_and_flags():
    limits = {"maxInputTokens": 63, "maxTotalTokens": 64, "maxBatchSize": 3, "maxBatchTokens": 64}
    limits |= {
        "maxConcurrentRequests": 3,
        "maxPromptsPerRequest": 2,
        "maxPayloadBytes": 5000,
        "tokenizerWorkers": 4,
    }
    origins = ["*", "http://[::1]:3000"]
    service = {"corsOrigins": origins, "allowedHosts": ["*.example.com"]}
    spec = parse_spec(
        MINIMAL | {"limits": limits, "service": service, "runtime": {"structuredOutput": False}}
    )
    flags = ApiFlags(63, 3, 64, 3, 2, 5000, 4, origins, False, ["*.example.com"])
    assert spec.api_settings() == flags.chosen(LimitFlags(context=64))
    assert all(value != getattr(ApiSettings(), name) for name, value in spec.api_settings())
    assert parse_spec(MINIMAL).api_settings() == ApiFlags().chosen(LimitFlags()) == ApiSettings()
    assert spec.model_options() == ModelOptions()
    with pytest.raises(LayerlineError, match="--max-input-tokens must be less than --max-total-tokens"):
        flags.chosen(LimitFlags(context=63))
