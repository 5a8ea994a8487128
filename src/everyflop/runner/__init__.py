"""Executes a step on the device: request slots, CUDA graphs, sampling."""
