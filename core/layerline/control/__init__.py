"""Observe, plan, apply: the one loop behind both the operator and local mode."""
