"""Tracks which sequences hold which pages of the KV pool. The pages' contents live on the shards."""
