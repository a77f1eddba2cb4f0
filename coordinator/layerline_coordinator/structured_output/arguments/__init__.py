"""Handles a tool's arguments where a model writes them in another syntax than JSON."""
