"""The HTTP client that reads ranges from an origin or a source, with its retries and credentials."""
