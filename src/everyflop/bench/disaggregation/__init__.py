"""`plan --trace`: whether a fleet should split prefill from decode."""
