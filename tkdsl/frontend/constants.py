"""Compile-time constants: comparing them, and noticing when one that a kernel read has changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

MISSING = object()


class _Identity:
    """Stands for an unhashable object, and keeps it alive."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def freeze(item: Any, within: tuple[int, ...] = ()) -> Any:
    """A key that is equal exactly for constants that compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(item)
    if kind in (int, bool, str) or item is None:
        return kind, item
    if isinstance(item, float):
        return kind, item.hex()
    if isinstance(item, np.ndarray | np.generic):
        return kind, item.dtype, item.shape, item.tobytes()
    if id(item) in within:
        return None
    parts: Any
    if isinstance(item, tuple | list | dict | set):
        parts = item.items() if isinstance(item, dict) else item
    elif isinstance(item, FunctionType):  # so that a lambda written in a call is not new on each call
        cells = [cell_contents(cell) for cell in item.__closure__ or ()]
        parts = item.__code__, _Identity(item.__globals__), item.__defaults__, item.__kwdefaults__, cells
    elif isinstance(item, functools.partial):
        parts = item.func, item.args, item.keywords
    else:
        try:
            hash(item)
        except TypeError:
            return _Identity(item)
        return kind, item
    return kind, tuple(freeze(part, (*within, id(item))) for part in parts)


class Dependencies:
    """The globals, closure variables and attributes that a parse read."""

    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], Any], Any, Hashable]] = {}

    def read(self, owner: Any, name: Hashable, fetch: Callable[[], Any]) -> Any:
        item = fetch()
        if (id(owner), name) not in self._reads:
            self._reads[id(owner), name] = fetch, MISSING if _is_mutable(item) else item, freeze(item)
        return item

    def result_of(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a call whose reads cannot be watched. To notice a change, each call of the kernel repeats it."""
        item = function(*args, **kwargs)

        def again() -> Any:
            try:
                return function(*args, **kwargs)
            except Exception:  # the next parse reports it
                return MISSING

        if freeze(again()) == freeze(item):  # otherwise it makes a new object each time, which tells nothing
            self.read(function, freeze((args, kwargs)), again)
        return item

    def unchanged(self) -> bool:
        for fetch, item, frozen in self._reads.values():
            now = fetch()
            if now is not item and freeze(now) != frozen:
                return False
        return True


def _is_mutable(item: Any) -> bool:
    """Whether the same object may freeze differently later."""
    if isinstance(item, tuple):
        return any(map(_is_mutable, item))
    return isinstance(item, list | dict | set | np.ndarray)
