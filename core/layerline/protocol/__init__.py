"""Defines what the operator, coordinators and shards send each other, and what they store.

The names of the records' fields are JSON keys that other releases read, so none may be renamed.
"""
