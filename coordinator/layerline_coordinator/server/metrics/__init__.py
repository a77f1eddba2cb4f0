"""Builds the reply of `/metrics`, all of which docs/monitoring.md lists."""
