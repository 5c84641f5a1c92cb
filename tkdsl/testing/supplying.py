"""The strategies that a user gives `check`, in each of their forms."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from tkdsl.errors import ArgumentError
from tkdsl.testing.cases import Case
from tkdsl.testing.subject import Subject
from tkdsl.testing.values import VALUES

POOL = 24  # elements that are drawn for an array; a larger one repeats them at random
_FORMS = "give a Hypothesis strategy, a function of the sizes such as `lambda V: st.integers(0, V - 1)`, or an array"


class _Sizes(dict[str, int]):
    """Answers to `sizes["N"]` and to `sizes.N`."""

    def __getattr__(self, name: str) -> int:
        if name not in self:
            raise AttributeError(f"the signature has no size `{name}`; it has {', '.join(self)}")
        return self[name]


class Supplier:
    def __init__(self, subject: Subject, strategies: Mapping[str, Any] | None) -> None:
        if not isinstance(strategies, Mapping | None):
            raise ArgumentError("`strategies` maps the names of parameters and sizes to strategies", hint=_FORMS)
        self.subject = subject
        given = dict(strategies or {})
        known = [*(name for name, entry in subject.entries.items() if entry.dtype), *subject.sizer.symbols]
        for name, item in given.items():
            if name not in known:
                raise ArgumentError(f"there is a strategy for `{name}`", hint=f"the signature has {', '.join(known)}")
            if isinstance(item, str) and item not in VALUES:
                raise ArgumentError(f"there are no {item!r} values", hint=f"{_FORMS}, or one of {', '.join(VALUES)}")
        self.kinds: dict[str, str] = {name: item for name, item in given.items() if isinstance(item, str)}
        self.sizes = {name: item for name, item in given.items() if name not in subject.entries}
        self.arguments = {name: item for name, item in given.items() if name not in (*self.kinds, *self.sizes)}

    def first(self, draw: st.DrawFn) -> tuple[dict[str, int], dict[str, Any]]:
        """What can be drawn before the other sizes: some sizes, and arguments whose shapes decide some more."""
        sizes = {name: _drawn(draw, item) for name, item in self.sizes.items()}
        for name, size in sizes.items():
            if not isinstance(size, int | np.integer) or size < 0:
                raise ArgumentError(f"the strategy for `{name}` gave {size!r}", hint="a size is a whole number")
        early = {name: _drawn(draw, item) for name, item in self.arguments.items() if not callable(item)}
        for name, item in early.items():
            for size, length in zip(self.subject.entries[name].shape or (), np.shape(item)):
                assume(not isinstance(size, str) or sizes.setdefault(size, length) == length)
        return {name: int(size) for name, size in sizes.items()}, early

    def complete(self, draw: st.DrawFn, case: Case, early: Mapping[str, Any]) -> Case:
        for name, source in self.arguments.items():
            source = self._call(source, name, case) if callable(source) else source
            item = early[name] if name in early else _drawn(draw, source)
            shape = self.subject.shape_of(name, case.sizes)
            if np.ndim(item) == 0 and isinstance(source, st.SearchStrategy):
                item = [item, *(draw(source) for _ in range(min(math.prod(shape), POOL) - 1))]
            elif np.ndim(item) and np.shape(item) != shape:
                message = f"the strategy for `{name}` gave shape {np.shape(item)}, where the signature needs {shape}"
                raise ArgumentError(message, hint=_FORMS)
            numbers = np.ravel(item).tolist()
            if not all(isinstance(number, int | float) for number in numbers):
                raise ArgumentError(f"the strategy for `{name}` gave {item!r:.80}, not numbers", hint=_FORMS)
            case = replace(case, supplied=case.supplied | {name: numbers})
        return case

    def _call(self, function: Callable[..., Any], name: str, case: Case) -> Any:
        """Its parameters ask by name for sizes, other arguments, or `shape`, `dtype`, `rng` and `sizes`."""
        entry, sizes = self.subject.entries[name], _Sizes(case.sizes)
        assert entry.dtype is not None
        offered = {"shape": self.subject.shape_of(name, sizes), "dtype": entry.dtype.dtype, "sizes": sizes, **sizes}
        offered["rng"] = np.random.default_rng([case.seed, len(case.supplied)])
        parameters = inspect.signature(function).parameters
        asked: dict[str, Any] = {}
        for key, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                asked |= sizes
            elif key in offered or key in self.subject.entries:
                asked[key] = offered[key] if key in offered else self.subject.argument(key, case)
            elif parameter.default is parameter.empty and len(parameters) == 1:
                return function(sizes)
            elif parameter.default is parameter.empty:
                hint = f"it may ask for {', '.join([*offered, *self.subject.entries])}"
                raise ArgumentError(f"the strategy for `{name}` asks for `{key}`", hint=hint)
        return function(**asked)


def _drawn(draw: st.DrawFn, item: Any) -> Any:
    return draw(item) if isinstance(item, st.SearchStrategy) else item
