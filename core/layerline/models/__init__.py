"""A model as plain data: its GGUF header, the layout of its layers, and its sizes. None of it needs torch."""
