# One GGUF on a claim, over GPUs of unequal size. The shard image must be the CUDA build.
apiVersion: layerline.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: llama
spec:
  model:
    uri: pvc://models/llama-70b-Q4_K_M.gguf
  shards:
    - name: l4
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      resources: {limits: {nvidia.com/gpu: 1, memory: 4Gi}}
    - name: t4
      count: 2
      nodeSelector: {nvidia.com/gpu.product: Tesla-T4}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      resources: {limits: {nvidia.com/gpu: 1, memory: 4Gi}}
      podTemplate:
        spec: {runtimeClassName: nvidia}
  limits: {maxTotalTokens: 8192}
