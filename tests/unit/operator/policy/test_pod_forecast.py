"""What the forecast assumes of pods that do not exist yet."""

import pytest

from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.planner.fit_check import check_fit, devices_of
from layerline.spec.cluster import parse_spec
from layerline_operator.policy.pod_forecast import AdmittedGroup, forecast_pods
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER
from support.planning import model
from support.rollouts import CONFIG


@pytest.mark.parametrize(
    "container", [{"env": [{"name": "LAYERLINE_DEVICE", "value": "cpu cpu"}]}, {"command": ["my-shard"]}]
)
def test_a_pod_whose_template_may_give_it_more_devices_is_not_refused_for_too_few(container):
    def check(**fields):
        own = {"spec": {"containers": [{"name": "shard", **fields}]}}
        shards = [{"name": "a", "resources": {"limits": {"memory": "4Gi"}}, "podTemplate": own}]
        spec = parse_spec({"model": {"uri": "hf://org/repo"}, "shards": shards})
        (group,), template = (
            spec.shards,
            build_replica_template(CLUSTER, spec, CONFIG).shards(CLUSTER, 0)["a"],
        )
        pods, _ = forecast_pods([AdmittedGroup(group, template, group.shard_resources)], [], ranks=2)
        check_fit(model(ranks=2), devices_of(pods), Limits())

    check(**container)
    with pytest.raises(LayerlineError, match="needs 2 shards"):
        check(env=[{"name": "OTHER", "value": "1"}])
