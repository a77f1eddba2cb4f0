"""What /metrics gives. docs/monitoring.md lists all of it."""
