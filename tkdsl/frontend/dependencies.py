"""Guards on Python state: records what a parse read, and tests whether it is unchanged.

Variables and attributes are read again on each call of the kernel. Calls whose reads cannot be watched are recorded,
and replayed in order. Where one makes a new object each time, the calls that follow it are given the new one.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tkdsl.errors import CompileError, Location
from tkdsl.frontend import purity
from tkdsl.frontend.constants import MISSING, freeze, is_inert, is_mutable
from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block
from tkdsl.language.scope import Scope, active_scope
from tkdsl.language.values import RUN_TIME, Iteration, NeedsConstant, same_kind

RANDOM_REPLAYS = 64  # so that even a tossed coin does not pass for a constant
_AS_ARGUMENT = "work it out before the call, and pass it to the kernel as an argument"
_watcher: ContextVar[Dependencies] = ContextVar("tkdsl dependencies")


class OfParse:
    """The base of things that have a meaning only within one parse, so that no call on them can be replayed."""


def evaluate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call plain Python for the kernel that is being parsed."""
    return _watcher.get().call(function, args, kwargs)


def is_made(item: Any) -> bool:
    """Whether a recorded call gave this object, so that its replay may give another."""
    return _watcher.get().is_made(item)


@dataclass(frozen=True, eq=False)
class _Call:
    name: str
    inputs: tuple[Any, Any, Any]  # the function and its arguments, with containers as they were beforehand
    outcome: Hashable  # frozen, with only the type of each object
    objects: list[Any]  # those of the outcome
    touched: frozenset[int]  # the identities of the objects that recorded calls made, and that this took or gave
    is_pure: bool
    location: Location | None


def _copied(item: Any, replacements: Mapping[int, Any]) -> Any:
    if id(item) in replacements:
        return replacements[id(item)]
    if type(item) is dict:
        return {key: _copied(part, replacements) for key, part in item.items()}
    if type(item) in (list, tuple) or (isinstance(item, tuple) and hasattr(item, "_make")):
        return same_kind(item, [_copied(part, replacements) for part in item])
    if isinstance(item, MethodType) and id(item.__self__) in replacements:
        return MethodType(item.__func__, replacements[id(item.__self__)])
    return item


def _outcome(result: Any, args: Sequence[Any], objects: list[Any]) -> Hashable:
    """A call may also change its arguments, as a shuffle does."""
    changeable = [item for item in args if isinstance(item, list | dict | np.ndarray)]
    return freeze((result, *changeable) if changeable else result, (), objects)  # type: ignore[no-any-return]


def _is_of_parse(leaf: Any) -> bool:
    return isinstance(
        getattr(leaf, "__tkdsl_function__", leaf) if callable(leaf) else leaf, (*RUN_TIME, Iteration, OfParse)
    )


class Dependencies:
    def __init__(self) -> None:
        self._reads: dict[tuple[int, str], tuple[Callable[[], Any], Any, Hashable]] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._made: dict[int, Block] = {}  # by the identity of each object that a recorded call gave, where it did
        self._scope: Any = None

    @contextmanager
    def watching(self, scope: Scope) -> Iterator[None]:
        """Record the reads of the parse that runs within this context."""
        token, self._scope = _watcher.set(self), scope
        try:
            yield
        finally:
            _watcher.reset(token)
            self._scope, self._made = None, {}
        self._drop_pure_calls()
        if self._calls:
            with active_scope(None):
                self._refuse_unrepeatable()
            self._reads[id(self), ""] = lambda: self._first_changed() is None, True, freeze(True)

    def read(self, owner: Any, name: str, fetch: Callable[[], Any]) -> Any:
        item = fetch()
        if (id(owner), name) not in self._reads:
            self._reads[id(owner), name] = fetch, MISSING if is_mutable(item) else item, freeze(item)
        return item

    def attribute(self, owner: Any, name: str) -> Any:
        """Read an attribute, or return `MISSING`. A property may give a new value each time."""
        fetch = functools.partial(getattr, owner, name, MISSING)
        if id(owner) in self._made:
            return self._record(getattr, fetch.args, {}, name, is_pure=True)
        if type(owner) is ModuleType and name in vars(owner):  # Every call reads it again, and this way is quicker.
            return self.read(owner, name, functools.partial(vars(owner).get, name, MISSING))
        if (id(owner), name) in self._reads or freeze(fetch()) == freeze(fetch()):
            return self.read(owner, name, fetch)
        return self._record(getattr, fetch.args, {}, name, is_pure=False)

    def is_made(self, item: Any) -> bool:
        return id(item) in self._made

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if purity.ignores_state(function, args, kwargs):
            return function(*args, **kwargs)
        is_bound = isinstance(function, BuiltinFunctionType | MethodType) and not is_inert(function)
        given = list(purity.leaves((function.__self__ if is_bound else None, *args, *kwargs.values())))
        unknown = [leaf for leaf in given if not (purity.is_plain(leaf) or self.is_made(leaf))]
        name = str(getattr(function, "__name__", type(function).__name__))
        outer = (leaf for leaf in given if self._made.get(id(leaf), self._scope.block) is not self._scope.block)
        if any(purity.advances(function, leaf) for leaf in outer):  # a body is parsed once, however often it runs
            message = f"`{name}` changes an object that was made outside this run-time loop or branch"
            raise NeedsConstant(message, hint="work out all its results beforehand, and index them")
        if any(map(_is_of_parse, unknown)):
            if any(not (callable(leaf) or _is_of_parse(leaf) or purity.is_plain(leaf)) for leaf in given):
                message = f"cannot watch an object for changes while `{name}` is also given the kernel's own values"
                raise CompileError(message, hint=_AS_ARGUMENT)
            return function(*args, **kwargs)
        if self.is_made(function):  # whatever made it is replayed first
            unknown = [leaf for leaf in unknown if not (is_bound and leaf is function.__self__)]
        return self._record(
            function, args, kwargs, name, not unknown and (self.is_made(function) or purity.is_pure(function))
        )

    def _record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str, is_pure: bool) -> Any:
        inputs, emitted = _copied((function, tuple(args), dict(kwargs)), {}), self._scope.ops_made
        result = function(*args, **kwargs)
        if self._scope.ops_made > emitted or any(map(_is_of_parse, purity.leaves(result))):
            return result  # it called the language's functions
        taken = (getattr(function, "__self__", None), *purity.leaves(inputs))
        if is_pure and not any(map(self.is_made, taken)) and all(map(purity.is_plain, purity.leaves(result))):
            return result
        objects: list[Any] = []
        outcome = _outcome(result, args, objects)
        self._made |= {id(item): self._scope.block for item in objects if not self.is_made(item)}
        touched = frozenset(id(item) for item in (*taken, *objects) if self.is_made(item))
        call = _Call(name, inputs, outcome, objects, touched, is_pure, self._scope.location)
        self._calls.setdefault(call if touched else (freeze(inputs), outcome), call)  # an unrolled loop repeats some
        return result

    def _drop_pure_calls(self) -> None:
        """Keep only those that share an object, however indirectly, with a call that is not pure."""
        users: defaultdict[int, list[_Call]] = defaultdict(list)
        for call in self._calls.values():
            for identity in call.touched:
                users[identity].append(call)
        impure = [call for call in self._calls.values() if not call.is_pure]
        kept = reachable(impure, lambda call: [user for identity in call.touched for user in users.pop(identity, ())])
        self._calls = {key: call for key, call in self._calls.items() if call in kept}

    def _refuse_unrepeatable(self) -> None:
        states, call = purity.random_states(), self._first_changed()
        if states != purity.random_states() or any(purity.is_random(x.inputs[0]) for x in self._calls.values()):
            for _ in range(RANDOM_REPLAYS):
                call = call or self._first_changed()
        if call:
            message = f"`{call.name}` gives another result each time, so it cannot be a compile-time constant"
            raise CompileError(message, call.location, _AS_ARGUMENT)

    def _first_changed(self) -> _Call | None:
        replacements: dict[int, Any] = {}
        for call in self._calls.values():
            function, args, kwargs = _copied(call.inputs, replacements)
            objects: list[Any] = []
            try:
                if _outcome(function(*args, **kwargs), args, objects) != call.outcome:
                    return call
            except Exception:  # the next parse reports it
                return call
            for old, new in zip(call.objects, objects):
                replacements[id(old)] = new
        return None

    def unchanged(self) -> bool:
        for fetch, item, frozen in self._reads.values():
            now = fetch()
            if now is not item and freeze(now) != frozen:
                return False
        return True

    def settings(self) -> dict[str, Hashable]:
        """For each name, all that was found under it."""
        found: defaultdict[str, list[Hashable]] = defaultdict(list)
        for (_, name), (_, _, frozen) in self._reads.items():
            found[name].append(frozen)
        for call in self._calls.values():
            found[call.name].append(call.outcome)
        return {name: tuple(values) for name, values in found.items()}
