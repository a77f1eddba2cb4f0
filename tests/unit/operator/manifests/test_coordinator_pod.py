"""Which settings reach the coordinator's pod."""

from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.coordinator_pod import coordinator_body
from support.fake_kube import CLUSTER
from support.operator_inputs import (
    spec_with,
)


def test_traces_and_json_logs_reach_the_coordinator_as_variables():
    def variables(config, **sections):
        (only,) = coordinator_body(CLUSTER, spec_with(**sections), config)["spec"]["containers"]
        return {entry["name"]: entry["value"] for entry in only["env"]}

    tracing = {"otlpEndpoint": "http://collector:4318/$(HOME)", "traceSamplePercent": 5}
    with_both = variables(OperatorConfig("o", "s", log_format="json"), observability=tracing)
    assert dict(with_both.items() - variables(OperatorConfig("o", "s")).items()) == {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318/$$(HOME)",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.05",
        "LAYERLINE_LOG_FORMAT": "json",
    }
