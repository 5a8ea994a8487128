# Turns Flower's telemetry off before any test imports Flower.
import everyflop.apps.federated.flower  # noqa: F401
