"""The hardware under a shard: which devices there are, their memory, speed and limits, and their faults."""
