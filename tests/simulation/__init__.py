"""The real control loop, planner and coordinator, over fake shards and in virtual time."""
