# A 135M model drafts tokens for the 1.7B, so that one pass over the shards yields several. The answers are
# those of the 1.7B alone. The last shard holds the draft, and is given fewer layers if it lacks the room.
apiVersion: layerline.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: hasty
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-1.7B-Instruct
    draft:
      uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  shards:
    - {name: cpu, count: 2, resources: {limits: {cpu: 2, memory: 2Gi}}}
