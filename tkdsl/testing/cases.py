"""One example, as the few choices that make it, so that a line of text can make it again."""

from __future__ import annotations

import base64
import binascii
import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.testing.values import LAYOUTS, VALUES

LONGEST_PLAIN_TEXT = 400


@dataclass(frozen=True)
class Case:
    sizes: dict[str, int] = field(default_factory=dict)
    tiles: list[int] = field(default_factory=lambda: [1])  # for the interpreter's loops, in turn
    values: dict[str, str] = field(default_factory=dict)  # by parameter, where they are not normal
    layouts: dict[str, str] = field(default_factory=dict)  # where they are not contiguous
    supplied: dict[str, list[Any]] = field(default_factory=dict)  # all of an argument's elements, or some to pick from
    seed: int = 0
    schedule: int = 0  # how far down a compiled back end's shortlist to go

    def __str__(self) -> str:
        usual = asdict(Case())
        text = json.dumps({key: item for key, item in asdict(self).items() if item != usual[key]})
        return text if len(text) <= LONGEST_PLAIN_TEXT else base64.b64encode(zlib.compress(text.encode())).decode()

    @staticmethod
    def parse(text: str) -> Case:
        try:
            case = Case(**json.loads(text if text.startswith("{") else zlib.decompress(base64.b64decode(text))))
            is_valid = (
                all(type(n) is int and n >= 0 for n in (*case.sizes.values(), *case.tiles, case.seed, case.schedule))
                and min(case.tiles) > 0
                and set(case.values.values()) <= set(VALUES)
                and set(case.layouts.values()) <= set(LAYOUTS)
                and all(isinstance(n, int | float) for numbers in case.supplied.values() for n in numbers)
            )
        except (ValueError, TypeError, AttributeError, binascii.Error, zlib.error):
            is_valid = False
        if not is_valid:
            raise ArgumentError(f"{text!r} is not a case", hint="copy it whole from the last line of a failure")
        return case
