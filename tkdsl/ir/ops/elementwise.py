"""The elementwise ops. A new one is a row here and a row in each compiled back end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tkdsl.ir.dtypes import Kind

FLOAT = frozenset({Kind.FLOAT})
INTEGER = frozenset({Kind.INTEGER})
NUMBER = FLOAT | INTEGER
BITS = INTEGER | {Kind.BOOL}
ANY = NUMBER | BITS


@dataclass(frozen=True)
class Elementwise:
    """Operands share one dtype, of one of `kinds`. The result has it too, unless the op `compares`."""

    arity: int
    kinds: frozenset[Kind]
    numpy: Callable[..., Any]
    compares: bool = False
    special: bool = False  # needs a polynomial or a special-function unit


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), dtype=x.dtype)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return np.asarray(np.multiply(a, b, dtype=np.longdouble) + c).astype(np.result_type(a, b, c))


ELEMENTWISE: dict[str, Elementwise] = {
    "add": Elementwise(2, NUMBER, np.add),
    "sub": Elementwise(2, NUMBER, np.subtract),
    "mul": Elementwise(2, NUMBER, np.multiply),
    "fma": Elementwise(3, FLOAT, _fma),  # a * b + c, rounded once. Only passes make it.
    "div": Elementwise(2, FLOAT, np.divide, special=True),
    "floordiv": Elementwise(2, NUMBER, np.floor_divide, special=True),
    "mod": Elementwise(2, NUMBER, np.mod, special=True),
    "pow": Elementwise(2, FLOAT, np.power, special=True),
    "atan2": Elementwise(2, FLOAT, np.arctan2, special=True),
    "hypot": Elementwise(2, FLOAT, np.hypot, special=True),
    "copysign": Elementwise(2, FLOAT, np.copysign),
    "maximum": Elementwise(2, NUMBER, np.maximum),
    "minimum": Elementwise(2, NUMBER, np.minimum),
    "neg": Elementwise(1, NUMBER, np.negative),
    "abs": Elementwise(1, NUMBER, np.abs),
    "and": Elementwise(2, BITS, np.bitwise_and),
    "or": Elementwise(2, BITS, np.bitwise_or),
    "xor": Elementwise(2, BITS, np.bitwise_xor),
    "not": Elementwise(1, BITS, np.invert),
    "shl": Elementwise(2, INTEGER, np.left_shift),
    "shr": Elementwise(2, INTEGER, np.right_shift),
    "floor": Elementwise(1, FLOAT, np.floor),
    "ceil": Elementwise(1, FLOAT, np.ceil),
    "round": Elementwise(1, FLOAT, np.rint),
    "rsqrt": Elementwise(1, FLOAT, lambda x: 1 / np.sqrt(x), special=True),
    "erf": Elementwise(1, FLOAT, _erf, special=True),
    **{
        name: Elementwise(1, FLOAT, getattr(np, name), special=True)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tanh")
    },
    "eq": Elementwise(2, ANY, np.equal, compares=True),
    "ne": Elementwise(2, ANY, np.not_equal, compares=True),
    "lt": Elementwise(2, NUMBER, np.less, compares=True),
    "le": Elementwise(2, NUMBER, np.less_equal, compares=True),
}


@dataclass(frozen=True)
class Reduction:
    combine: str  # the elementwise op that combines two elements
    identity: Callable[[Any], Any]  # of a dtype


REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction("add", lambda dtype: 0),
    "prod": Reduction("mul", lambda dtype: 1),
    "max": Reduction("maximum", lambda dtype: dtype.limits[0]),
    "min": Reduction("minimum", lambda dtype: dtype.limits[1]),
}
