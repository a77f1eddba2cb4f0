"""Turns JSON schemas, regular expressions and grammars into llguidance grammars, and computes their masks."""
