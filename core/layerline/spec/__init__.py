"""What a user writes in an InferenceCluster. The CRD is generated from it, docstrings included.

Defaults live here and not in the CRD, where they would be stored for good. Each CEL rule has a
validator beside it, for manifests that are read without an API server.
"""

from layerline.spec.cluster import (
    GROUP,
    KIND,
    PLURAL,
    VERSION,
    InferenceClusterSpec,
    Service,
    ShardGroup,
    parse_security,
    parse_spec,
)
from layerline.spec.common import Placement, Section, cel, keyed_by
from layerline.spec.model import Model
from layerline.spec.rollout import Rollout

__all__ = [
    "GROUP",
    "KIND",
    "PLURAL",
    "VERSION",
    "InferenceClusterSpec",
    "Model",
    "Placement",
    "Rollout",
    "Section",
    "Service",
    "ShardGroup",
    "cel",
    "keyed_by",
    "parse_security",
    "parse_spec",
]
