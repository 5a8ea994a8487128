"""`--goodput`, which `bench serve` and `plan` share."""

from everyflop.core.errors import InputError


def limits_ms(texts: list[str]) -> dict[str, float]:
    pairs = [pair.partition(":") for text in texts for pair in text.replace(",", " ").split()]
    try:
        return {name.lower(): float(value.removesuffix("ms")) for name, _, value in pairs}
    except ValueError as error:
        raise InputError(f"--goodput takes limits in ms, like ttft:200,tpot:20, not {' '.join(texts)!r}.") from error
