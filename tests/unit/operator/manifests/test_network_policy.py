"""Whom the NetworkPolicy admits."""

from layerline.spec.security import NetworkPolicy
from layerline_operator.manifests.network_policy import network_policy
from support.fake_kube import CLUSTER


def test_the_network_policy_opens_only_the_api_to_strangers():
    def rules(**wanted):
        return network_policy(CLUSTER, NetworkPolicy(**wanted), "system")["spec"]["ingress"]

    known, strangers = rules()
    assert strangers == {"ports": [{"protocol": "TCP", "port": 8080}]}
    assert rules(admit_all_clients=False) == [known]
    own, operator = known["from"]
    assert own == {"podSelector": {"matchLabels": {"layerline.dev/cluster": "smol"}}}
    assert operator["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "system"}}
