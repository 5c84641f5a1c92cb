"""Memoization for short-lived objects. A schedule search makes thousands, and `functools` is slow to set each up."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Memo(dict[K, V]):
    __slots__ = ("compute",)
    compute: Callable[[K], V]

    def __missing__(self, key: K) -> V:
        value = self[key] = self.compute(key)
        return value


def memoized(compute: Callable[[K], V]) -> Callable[[K], V]:
    """`functools.cache` for a function of one argument."""
    memo: _Memo[K, V] = _Memo()
    memo.compute = compute
    return memo.__getitem__


class cached_property(Generic[V]):
    """`functools.cached_property` without the lock that it takes in Python 3.11."""

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self.compute, self.name = compute, compute.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> V:
        value = instance.__dict__[self.name] = self.compute(instance)
        return value
