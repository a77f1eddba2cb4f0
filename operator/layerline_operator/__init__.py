"""The Kubernetes operator, which runs each InferenceCluster's pods and drives the core's control loop."""
