"""Holds the state of one sequence, from which everything on the shards can be computed again."""
