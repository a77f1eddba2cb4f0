"""Serves requests on a model's revisions: from prompts to tokens, back to text, and through upgrades."""
