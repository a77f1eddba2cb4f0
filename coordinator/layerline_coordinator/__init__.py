"""Answers HTTP, schedules tokens onto the ring of shards, and carries out plans. Internal."""
