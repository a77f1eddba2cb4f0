"""Keeps the shards running a plan: it watches them, changes plans, and recovers from their loss."""
