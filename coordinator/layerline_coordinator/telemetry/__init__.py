"""OTLP traces. Only `export` imports the SDK, and only `setup` imports that, once there is a collector."""
