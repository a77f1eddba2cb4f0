"""Renders a conversation into a prompt with the model's Jinja template, which is untrusted code."""
