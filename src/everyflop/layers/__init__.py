"""The pieces a decoder is built from."""
