"""The OpenAI-compatible routes, with their request bodies and reply formats."""
