"""Replaces the model that a coordinator serves, and checks the new one before it takes requests."""
