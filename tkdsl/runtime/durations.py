"""Seconds, as people give them and read them."""

from __future__ import annotations

from tkdsl.errors import ArgumentError


def check_budget(seconds: object) -> None:
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ArgumentError(f"the time budget is {seconds!r}", hint="give a number of seconds, 0 or more")


def unit_for(seconds: float) -> tuple[float, str]:
    """How many of the unit make a second, and its name."""
    return (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")


def spell_seconds(seconds: float) -> str:
    scale, unit = unit_for(seconds)
    return f"{seconds * scale:.4g} {unit}"
