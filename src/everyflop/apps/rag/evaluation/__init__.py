"""Measures answers and refusals on a file in the layout of SQuAD 2.0."""
