"""Prometheus metrics and OTLP traces. The OpenTelemetry SDK is imported only if there is a collector."""
