"""Sends the scheduler's steps to the pipeline, and delivers their tokens to the requests."""
