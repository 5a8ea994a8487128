"""A GGUF file as a model: its header, its config, and the names and types of its tensors. No torch."""
