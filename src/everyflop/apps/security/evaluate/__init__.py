"""The measurements behind docs/security.md. Run `python -m everyflop.apps.security.evaluate --help`."""
