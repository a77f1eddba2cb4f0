"""Holds the control loop, which observes the shards, plans, and directs the coordinator.

The operator and local mode both run it. Start at `loop.py`, which does all the I/O and keeps all the state.
"""
