"""Applications on top of the public API, each behind its own extra."""
