"""Decides what each step computes: token budget, pages, prefix cache. No torch."""
