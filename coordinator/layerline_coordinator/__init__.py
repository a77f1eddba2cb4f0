"""Answers HTTP, schedules tokens onto the pipeline of shards, and carries out plans. Internal."""
