"""The attributes and methods of arrays and tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.language import arithmetic, concatenation, reducing, scanning, shaping, suggestions
from tkdsl.language.library import complex_numbers, manipulation, products, sorting
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, Tile, operand, what


def _taking_spread(function: Callable[..., Any]) -> Callable[..., Any]:
    """As methods, `reshape` and `transpose` also take their sizes or axes as separate arguments."""

    def method(x: Any, *items: Any) -> Any:
        return function(x, items[0] if len(items) == 1 else items or None)

    method.__name__ = function.__name__
    return builtin(method)


_REDUCTIONS = ("sum", "prod", "max", "min", "mean", "var", "std", "argmax", "argmin", "any", "all")
METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(reducing, name) for name in _REDUCTIONS},
    "astype": arithmetic.astype,
    "bitcast": arithmetic.bitcast,
    "cumsum": scanning.cumsum,
    "cumprod": scanning.cumprod,
    "clip": arithmetic.clip,
    "round": arithmetic.round,
    "copy": builtin(operand),
    "repeat": concatenation.repeat,
    **{name: getattr(manipulation, name) for name in ("ravel", "squeeze", "take", "diagonal")},
    **{name: getattr(sorting, name) for name in sorting.__all__},
    "flatten": builtin(lambda x: shaping.reshape(operand(x), -1)),
    "conj": complex_numbers.conj,
    "conjugate": complex_numbers.conj,
    "dot": products.dot,
    "trace": products.trace,
    "swapaxes": shaping.swapaxes,
    "reshape": _taking_spread(shaping.reshape),
    "transpose": _taking_spread(shaping.transpose),
}
_OF_ARRAYS: dict[str, Callable[[Any], Any]] = {
    "shape": lambda x: x.shape,
    "ndim": lambda x: len(x.shape),
    "size": lambda x: math.prod(x.shape),
    "dtype": lambda x: x.dtype,
    "real": complex_numbers.real,
    "imag": complex_numbers.imag,
    "T": shaping.transpose,
    "mT": lambda x: shaping.swapaxes(x, -1, -2),
    **{name: functools.partial(functools.partial, method) for name, method in METHODS.items()},
}
_OF_TILES: dict[str, Callable[[Any], Any]] = {
    "start": lambda tile: tile.start,
    "stop": lambda tile: tile.stop,
    "size": lambda tile: tile.size,
    "index": lambda tile: Array(current().iota(tile.start, tile.size)),
}


def attribute(item: Any, name: str) -> Any:
    table = _OF_TILES if isinstance(item, Tile) else _OF_ARRAYS
    if name in table:
        return table[name](item if hasattr(item, "shape") or isinstance(item, Tile) else operand(item))
    hint = suggestions.advice_for(name, table, ".") or f"it has {', '.join(table)}"
    if name in suggestions.public_names() and not suggestions.has_advice(name) and table is _OF_ARRAYS:
        hint = f"write `tk.{name}(x)`"
    raise CompileError(f"{what(item)} has no attribute `{name}`", hint=hint)
