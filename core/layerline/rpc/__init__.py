"""How the processes call each other: gRPC channels and clients, mutual TLS, and health and link probes."""
