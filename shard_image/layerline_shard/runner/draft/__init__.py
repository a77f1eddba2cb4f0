"""The draft model, which runs on the last stage and proposes the tokens that follow each sampled token."""
