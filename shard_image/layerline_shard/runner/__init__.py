"""Runs steps through the loaded models, and keeps track of which models and layers are loaded."""
