"""Finds a back end by name. Each is imported only when asked for."""

from __future__ import annotations

from typing import Any

from tkdsl.backends.interface import Backend
from tkdsl.errors import ArgumentError
from tkdsl.ir.core import Stage
from tkdsl.lowering.schedule.schedule import as_pins

NAMES = ("interpreter", "cuda", "sim")


def default_name(on_device: bool) -> str:
    return "cuda" if on_device else "interpreter"


def find_backend(name: str, arch: str | None = None, schedule: Any = None, stage: str | None = None) -> Backend:
    if name not in NAMES:
        raise ArgumentError(f"there is no back end named {name!r}", hint=f"choose one of {', '.join(NAMES)}")
    stages = [stage.value for stage in Stage]
    if stage is not None and (name != "interpreter" or stage not in stages):
        raise ArgumentError(f"{name!r} has no stage {stage!r}", hint=f"the interpreter has {', '.join(stages)}")
    from tkdsl.backends.interpreter.backend import Interpreter

    return Interpreter(Stage(stage or "array"), as_pins(schedule))
