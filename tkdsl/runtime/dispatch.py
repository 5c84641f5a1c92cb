"""Dispatch from a call to compiled code: by the fast path, by a variant whose guards hold, or by building one."""

from __future__ import annotations

import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from tkdsl.backends.interface import Backend, View
from tkdsl.errors import ArgumentError, PerformanceWarning
from tkdsl.frontend.constants import freeze
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir.core import Function
from tkdsl.lowering.performance_warnings import collect_performance_warnings
from tkdsl.lowering.schedule_files import check_origin
from tkdsl.runtime import failures, hooks
from tkdsl.runtime.arguments import Formals, Given, describe, holds_lists, kind_of
from tkdsl.runtime.backends import backend_setting, default_name, find_backend
from tkdsl.runtime.call_key import call_key_of
from tkdsl.runtime.eviction import ConstantHistory
from tkdsl.runtime.fast_path import DECLINED, FastPath
from tkdsl.runtime.interop import jax_arrays, torch_tensors
from tkdsl.runtime.overlap import find_twins
from tkdsl.runtime.tuning.records import build_tuned
from tkdsl.runtime.variants import Variant

MOST_FAST_PATHS = 512  # for each kernel and back end
Found = tuple[Variant, dict[Any, Any]]  # with the value of each size and scalar


class Compiling:
    """One thread compiles at a time."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread that held it does not exist in a forked child
    os.register_at_fork(after_in_child=lambda: setattr(Compiling, "lock", threading.RLock()))


class Dispatcher(ABC):
    """A program that is compiled once for each kind of arguments. Subclasses say where its IR comes from."""

    __name__: str
    _backward: Callable[..., Any] | None = None  # the user's rule for its gradient

    def __init__(self, names: Sequence[str], backend: Backend | None = None, strict: bool = False) -> None:
        self.strict = strict
        self._names = names  # of the run-time parameters
        self._derived: dict[Any, Any] = {}  # what frameworks have made of it: operators, gradients and batched forms
        self._backend = backend  # or the arrays choose
        self._variants: dict[Hashable, list[Variant]] = {}
        self._history = ConstantHistory()
        self._fast_paths: defaultdict[object, dict[Hashable, FastPath]] = defaultdict(dict)  # by TKDSL_BACKEND
        self._siblings: dict[tuple[Backend | None, str | None], Any] = {(backend, None): self}

    @abstractmethod
    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function: ...

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The run-time arguments in order, and the constants."""
        return args, kwargs

    def _bound_to(self, backend: Backend) -> Self:
        """The same program on one back end. They share their variants."""
        key = backend, getattr(backend.pins, "target", None)  # equal schedules may have been filed for different GPUs
        if key not in self._siblings:
            sibling = object.__new__(type(self))
            sibling.__dict__ |= self.__dict__ | {
                "_backend": backend,
                "_fast_paths": defaultdict(dict),
                "_derived": {},
            }
            self._siblings.setdefault(key, sibling)
        found: Self = self._siblings[key]
        return found

    def _each_sibling(self) -> list[Self]:
        """A copy, for another thread may be binding one more."""
        return list(self._siblings.values())

    def _forget(self) -> None:
        """Drop all compiled code. The variants go first, or a call meanwhile could make a fast path to an old one."""
        self._variants.clear()
        for sibling in self._each_sibling():
            sibling._fast_paths.clear()

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], beneath_torch: bool = False) -> Any:
        key, words = call_key_of(args, kwargs)
        fast_paths = self._fast_paths[self._backend is None and backend_setting()]
        if (fast_path := fast_paths.get(key)) and (result := fast_path.take(args, words)) is not DECLINED:
            return result
        positional, constants = self._bind(args, kwargs)
        if jax_arrays.are_traced(positional):
            return hooks.call_through_jax(self, positional, constants)
        if holds_lists(positional):
            return self._call_with_lists(positional, constants)
        if not beneath_torch and torch_tensors.need_operator(positional):
            return hooks.call_through_torch(self, positional, constants)
        given = list(map(describe, positional, self._names))
        backend = self._backend_for(given)
        variant, sizes = self._variant(given, constants, backend, self._build)
        replay = getattr(variant.executable, "replay", None)
        if replay and key is not None and _allows_fast_path(given, len(args), variant):
            if len(fast_paths) >= MOST_FAST_PATHS:
                fast_paths.clear()
            fast_path = fast_paths[key] = FastPath(variant, replay(variant.call(given, sizes)), words, given)
            if (result := fast_path.take(args, words)) is not DECLINED:
                return result
        with failures.building(variant.function, variant.formals.assumptions, lambda: backend):
            return variant.run(given, sizes)

    def _call_with_lists(self, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _backend_for(self, given: Sequence[Given], chosen: Backend | None = None, names: Sequence[str] = ()) -> Backend:
        views = [(name, item.device) for name, item in zip(names or self._names, given) if isinstance(item, View)]
        where = [f"`{name}` is on {'the host' if device is None else f'GPU {device}'}" for name, device in views]
        for (_, device), place in zip(views, where):
            if device != views[0][1]:
                raise ArgumentError(f"{where[0]}, but {place}", hint="move all the arrays to one device")
        on_device = bool(views) and views[0][1] is not None
        backend = chosen or self._backend or find_backend(default_name(on_device))
        if views and backend.on_device != on_device:
            hint = "copy the arrays to the host" if on_device else 'move the arrays to a GPU, or use `.on("sim")`'
            raise ArgumentError(f"{where[0]}, where this back end cannot reach it", hint=hint)
        if on_device:
            backend = backend.for_device(views[0][1])  # type: ignore[attr-defined]
            check_origin(backend.pins, "", backend.target)  # `on` checked the kernel's name, but knew no GPU
        return backend

    def _preview(self, given: Sequence[Given], constants: dict[str, Any]) -> Found:
        """A variant that is parsed but not built, for arguments that need have no memory."""
        return self._variant(given, constants, None, self._parsed)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Hold the compiler's lock, and issue the performance warnings of the passes, which `strict` makes errors."""
        with Compiling.lock:
            with collect_performance_warnings(self.strict) as noted:
                yield
            for warning in noted:
                place = warning.location and warning.location.innermost
                file, line = (place.file, place.line) if place else ("", 0)
                warnings.warn_explicit(str(warning), PerformanceWarning, file, line)

    def _variant(
        self, given: Sequence[Given], constants: dict[str, Any], backend: Backend | None, make: Callable[..., Found]
    ) -> Found:
        key: Any = backend, tuple(kind_of(item, backend) for item in given), freeze(constants)
        if (found := self._find(key, given, backend)) is None:
            with self._compiling():
                if (found := self._find(key, given, backend)) is None:
                    found = make(given, constants, backend)
                    self._keep(key, found[0], constants)
        found[0].check(found[1])
        return found

    def _keep(self, key: Hashable, variant: Variant, constants: dict[str, Any]) -> None:
        variant.settings = {name: freeze(item) for name, item in constants.items()}
        for name, value in variant.dependencies.settings().items():
            variant.settings[name] = variant.settings.get(name), value
        if leaving := self._history.admit(variant.settings, variant.function.location):
            self._evict(lambda old: any(old.settings.get(name) == value for name, value in leaving))
        self._variants.setdefault(key, []).append(variant)

    def _evict(self, is_leaving: Callable[[Variant], bool]) -> None:
        """The lists are replaced, for another thread may be searching one."""
        for key, variants in list(self._variants.items()):
            self._variants[key] = [variant for variant in variants if not is_leaving(variant)]
            if not self._variants[key]:
                del self._variants[key]
        for sibling in self._each_sibling():
            sibling._fast_paths.clear()
            for key in [key for key in sibling._derived if isinstance(key[0], Variant) and is_leaving(key[0])]:
                del sibling._derived[key]

    def _find(self, key: Hashable, given: Sequence[Given], backend: Backend | None) -> Found | None:
        for variant in self._variants.get(key, ()):
            sizes = variant.formals.bind(given)
            suits = variant.suits(sizes) and variant.formals.is_aligned_as(given, backend)
            if suits and variant.dependencies.unchanged():
                twins = find_twins(self._names, given, variant.written) if backend and variant.written else {}
                if twins == variant.twins:
                    return variant, sizes
        return None

    def _parsed(
        self,
        given: Sequence[Given],
        constants: dict[str, Any],
        backend: Backend | None,
        twins: dict[int, int] | None = None,
    ) -> Found:
        formals, dependencies = Formals.of(self._names, given, twins or {}, backend), Dependencies()
        function = self._parse(formals, constants, dependencies)
        return Variant(formals, dependencies, function, twins or {}), formals.bind(given)

    def _checked(self, given: Sequence[Given], constants: dict[str, Any], backend: Backend) -> Found:
        variant, sizes = self._parsed(given, constants, backend)  # only a parse tells which arguments are written
        if twins := find_twins(self._names, given, variant.written):
            variant, sizes = self._parsed(given, constants, backend, twins)
        variant.check(sizes)
        return variant, sizes

    def _build(self, given: Sequence[Given], constants: dict[str, Any], backend: Backend) -> Found:
        variant, sizes = self._checked(given, constants, backend)
        with failures.building(variant.function, variant.formals.assumptions, lambda: backend):
            variant.executable = build_tuned(backend, variant.function, variant.formals.assumptions)
        return variant, sizes

    def _prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any], backend: Backend | None = None
    ) -> tuple[Variant, list[Given], Backend]:
        """A call, freshly parsed and checked, with nothing built."""
        positional, constants = self._bind(args, kwargs)
        if holds_lists(positional):
            raise ArgumentError("a call with lists cannot be tuned", hint="tune a kernel on one of the members")
        given = list(map(describe, positional, self._names))
        backend = self._backend_for(given, backend)
        return self._checked(given, constants, backend)[0], given, backend


def _allows_fast_path(given: Sequence[Given], positional: int, variant: Variant) -> bool:
    """Whether this call may have a fast path. Without arrays, it would miss a change of the current GPU."""
    arrays = [i for i, item in enumerate(given) if isinstance(item, View)]
    return bool(arrays) and arrays[-1] < positional and not variant.twins
