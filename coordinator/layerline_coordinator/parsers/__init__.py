"""Parses tool calls and reasoning out of each model family's output, and writes the grammars for them."""
