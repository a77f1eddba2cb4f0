"""How processes work together: a tensor-parallel group's collectives, and the memory that a pod shares."""
