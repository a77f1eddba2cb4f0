"""Builds a resource's status, its conditions and their Events. Nothing here does I/O."""
