"""Scripts that produce the figures in docs/. Run them from the root of the checkout, with `python -m`."""
