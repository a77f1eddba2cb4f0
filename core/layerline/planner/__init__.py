"""Decides the split. Plain functions over plain data: no I/O, clock or randomness."""
