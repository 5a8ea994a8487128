"""The guard's defences, for a program that calls a model itself. `everyflop guard` puts the same ones in a proxy."""

from everyflop.apps.security.guard.exchange import Exchange, Guard
from everyflop.apps.security.guard.policy import (
    BudgetPolicy,
    InjectionPolicy,
    LeakPolicy,
    LogitPolicy,
    Policy,
    ToolPolicy,
    load_policy,
)
from everyflop.apps.security.guard.refusal import Refusal

__all__ = [
    "BudgetPolicy",
    "Exchange",
    "Guard",
    "InjectionPolicy",
    "LeakPolicy",
    "LogitPolicy",
    "Policy",
    "Refusal",
    "ToolPolicy",
    "load_policy",
]
