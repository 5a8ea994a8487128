"""Replicas of the server behind vllm-router."""
