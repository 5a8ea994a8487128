"""Harmless probes for an endpoint that you run, judged by canaries."""
