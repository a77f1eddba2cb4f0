"""What the simulation puts in the place of Kubernetes, the network, the processes and the model."""
