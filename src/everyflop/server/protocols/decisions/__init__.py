"""Closed questions about a text, answered from the probabilities of one token."""
