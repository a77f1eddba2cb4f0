"""The draft model, which sits beside the head and guesses what will follow each sampled token."""
