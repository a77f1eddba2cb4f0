"""Parses regular expressions, and removes the look-arounds that llguidance does not support."""
