"""What the HTTP API and the engine exchange: requests, outputs and the `EngineClient` protocol."""
