"""Saved conversations: the KV of some tokens, in a file that any split of the same model can take."""
