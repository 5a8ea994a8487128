"""Keeps evicted prefix pages in host memory and on disk."""
