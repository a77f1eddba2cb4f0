"""Finds a model's files at each kind of origin: a hub, S3, an OCI registry or a web server."""
