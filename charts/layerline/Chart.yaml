apiVersion: v2
name: layerline
description: Serves a GGUF model that is too big for one machine on the unequal machines of a cluster
type: application
version: 0.1.0
appVersion: 0.1.0
# For a disruption budget's unhealthyPodEvictionPolicy, gRPC probes and traffic to terminating endpoints.
kubeVersion: ">=1.29.0-0"
