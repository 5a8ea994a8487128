"""Moves a prompt's pages from a prefill server to a decode server, with NIXL."""
