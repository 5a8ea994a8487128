"""Finds a GGUF model, and reads its weights and its tokenizer."""
