"""Typed access to a JSON config, with errors that name the field."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

from everyflop.core.errors import ModelError

LARGEST_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Fields:
    """A field that is null reads as absent. `prefix` places this object within its file."""

    values: dict[str, Any]
    prefix: str = "config.json: "

    def refuse(self, name: str, expected: str) -> NoReturn:
        found = f"is {self.values[name]!r:.80}" if name in self.values else "is missing"
        raise ModelError(f"{self.prefix}{name} {found}; {expected}.")

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.get(name):
                self.refuse(name, "that is not supported")

    def with_values(self, **values: Any) -> "Fields":
        return Fields(self.values | values, self.prefix)

    def with_defaults(self, **defaults: Any) -> "Fields":
        return self.with_values(**{name: self.get(name, default) for name, default in defaults.items()})

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None, least: int = 1, most: int = LARGEST_COUNT) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            upper = f" and at most {most:,}" if most < LARGEST_COUNT else ""
            self.refuse(name, f"it must be a whole number of at least {least}{upper}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(name, "it must be a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            self.refuse(name, "it must be true or false")
        return bool(value)

    def choice(self, name: str, choices: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(name, default)
        if value not in choices:
            self.refuse(name, f"supported: {', '.join(map(str, choices))}")
        return value

    def items(self, name: str, length: int) -> list[Any]:
        value = self.get(name)
        if not isinstance(value, list) or len(value) != length:
            self.refuse(name, f"it must be a list of {length} entries")
        return value

    def nested(self, name: str) -> "Fields":
        value = self.get(name, {})
        if not isinstance(value, dict):
            self.refuse(name, "it must be an object")
        return Fields(value, f"{self.prefix}{name}.")
