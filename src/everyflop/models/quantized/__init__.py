"""Quantised checkpoints: what a config says of them, and each format read into one record."""
