# Three shards and a spare that takes the layers of one that is lost, for a model that needs a hub token:
#   kubectl create secret generic hub --from-literal=token=TOKEN
apiVersion: layerline.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: steady
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0
    tokenSecretRef: {name: hub, key: token}
  shards:
    - name: cpu
      count: 3
      spares: 1
      resources: {limits: {cpu: 2, memory: 2Gi}}
  cache: {tokens: 16384}
  recovery: {detectionSeconds: 3, holdSeconds: 120}
  rebalance: {thresholdPercent: 40}
