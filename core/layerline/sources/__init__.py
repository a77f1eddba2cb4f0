"""Turns a model's URI into immutable bytes that shards can read by range."""
