"""Holds one module for each format of tool calls that a model writes within its content."""
