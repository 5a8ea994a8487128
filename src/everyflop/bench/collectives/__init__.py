"""Bandwidth and latency of collectives, measured here or read from nccl-tests."""
