"""The commands that run or plan a model on this machine, and those that start one component."""
