"""Vision towers: a spec for each family, and the one tower that runs them."""
