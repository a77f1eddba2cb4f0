"""Holds the gRPC services and the messages of a step. `make generate` writes the Python from the proto."""
