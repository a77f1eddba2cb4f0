"""The coordinator's process: its HTTP server, its gRPC service, and the routes that see its state."""
