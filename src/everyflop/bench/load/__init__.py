"""Load tests of any streaming server."""
