"""Tools for an operator's own endpoint: `audit` finds leaks, `guard` stops them, `watermark` recognises its text."""
