"""One module for each family of models, with a function that lays out its layers from a GGUF's header."""
