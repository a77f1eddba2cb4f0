"""Learns how a model writes its turns, by having its chat template write some."""
