"""Makes the operator's decisions from plain data. Nothing here does I/O or reads a clock."""
