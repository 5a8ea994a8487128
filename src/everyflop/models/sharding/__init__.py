"""One rank's share of a model: which part it is, reading only that part, and running it."""
