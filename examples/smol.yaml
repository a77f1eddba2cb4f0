# A small model over two CPU pods, neither of which could hold it alone. It needs no token and no volume.
apiVersion: layerline.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: smol
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  shards:
    - {name: big, resources: {limits: {memory: 768Mi}}}
    - {name: small, resources: {limits: {memory: 600Mi}}}
