"""The HTTP API: its formats, keys and limits. It reaches a model only through `EngineClient`."""
