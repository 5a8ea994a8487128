"""Checks each kernel against a float64 reference, and times it in turns with its peer."""
