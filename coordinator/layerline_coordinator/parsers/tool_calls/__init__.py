"""Parses and enforces the tool calls that a `CallLayout` describes."""
