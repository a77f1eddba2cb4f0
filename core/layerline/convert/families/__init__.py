"""One module for each family of models, which maps its config.json and its tensors to those of a GGUF."""
