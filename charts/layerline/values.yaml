images:
  # Whole references, both required. The coordinator and the source run from the operator's image.
  operator: ""
  shard: ""
  # The CUDA build of the shard, for groups that ask for a GPU. Empty gives them the one above.
  gpuShard: ""
  # The ROCm build, for groups that ask for amd.com/gpu. Empty gives them gpuShard.
  rocmShard: ""
  # For the operator and every pod that it creates. Empty leaves it to Kubernetes.
  pullPolicy: ""
  # Names of Secrets, which must exist in each namespace that has an InferenceCluster.
  pullSecrets: []

# For shard pods that ask for a GPU, where NVIDIA's runtime is not the nodes' default. Often "nvidia".
gpuRuntimeClassName: ""

# Whether an upgrade of this chart rolls out to the pods that serve. A resource's own
# spec.rollout.autoUpdate comes first.
autoUpdate: false

# The one namespace to serve, with a Role there. Empty serves all, with a ClusterRole.
watchNamespace: ""

# What an InferenceCluster may ask for. A list that is null allows anything, and an empty one nothing.
restrictions:
  # Hosts that models may come from, such as huggingface.co or "*.example.com".
  sourceHosts: null
  # Images that a podTemplate may name, such as "registry.example.com/*".
  images: null
  # Fields that a podTemplate may set, such as metadata.labels or spec.containers.env.
  podTemplateFields: null
  # Host paths, host namespaces and privileges, with which a pod can read any other on its node.
  hostAccess: false

# text or json, for the operator and the pods that it creates.
logFormat: text

# One leads. The other takes over if its node is lost, and replaces the shards that were lost with it.
replicas: 2

resources:
  requests: {cpu: 50m, memory: 160Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
podAnnotations: {}
priorityClassName: ""

monitoring:
  # These two need the Prometheus Operator's resources.
  podMonitor: false
  alerts: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # For all three, if your Prometheus selects them by label.
  labels: {}
