"""Decides how a model's layers are split over the shards, and how much memory that takes.

These are plain functions over plain data, with no I/O, clock or randomness. Start at `layout.plan_layout`.
"""
