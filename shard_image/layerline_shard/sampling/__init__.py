"""Turns logits into tokens: logits processors, verification of draft tokens, and log probabilities."""
