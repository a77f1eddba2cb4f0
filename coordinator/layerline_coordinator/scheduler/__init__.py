"""Decides which tokens of which sequences go into each step."""
