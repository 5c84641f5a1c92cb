"""`@tk.kernel`."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from tkdsl.backends.interface import Backend, View
from tkdsl.errors import ArgumentError, CompileError
from tkdsl.frontend import source
from tkdsl.frontend.constants import Dependencies, freeze
from tkdsl.frontend.kernel import parse
from tkdsl.ir.core import Function
from tkdsl.runtime.arguments import Formals, Given, describe, kind_of
from tkdsl.runtime.arrays import view_of
from tkdsl.runtime.backends import backend_setting, default_name, find_backend
from tkdsl.runtime.cliffs import report_cliffs
from tkdsl.runtime.overlap import find_twins
from tkdsl.runtime.shortcuts import DECLINED, Shortcut, outline_of
from tkdsl.runtime.variants import Variant

if TYPE_CHECKING:
    from tkdsl.runtime.built import Built

MOST_SHORTCUTS = 512  # for each kernel and back end
Shortcuts = dict[Hashable, Shortcut]

_compiling = threading.RLock()


def _renew_lock() -> None:
    """The thread that held it does not exist in a forked child."""
    global _compiling
    _compiling = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Kernel:
    """A function that is parsed and compiled when it is called, once for each kind of arguments."""

    __name__: str

    def __init__(self, function: Callable[..., Any], example: str | None = None, strict: bool = False) -> None:
        function = getattr(function, "__tkdsl_function__", function)
        if not isinstance(function, FunctionType):
            hint = 'write `@tk.kernel` or `@tk.kernel(example="...")` directly above a `def`'
            raise CompileError(f"a kernel must be a Python function, not `{type(function).__name__}`", hint=hint)
        functools.update_wrapper(self, function)
        self.__tkdsl_function__ = function
        self.example = example
        self.strict = strict
        self._lines = source.lines_of(function)  # kept, because the file may be edited before the first call
        self._signature = inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise CompileError(f"the kernel `{self.__name__}` takes `*args` or `**kwargs`", hint="name each parameter")
        self._names = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._variants: dict[Hashable, list[Variant]] = {}
        self._shortcuts: defaultdict[object, Shortcuts] = defaultdict(dict)  # by back end, or TKDSL_BACKEND

    def __repr__(self) -> str:
        return f"<tkdsl kernel {self.__name__}{self._signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(None, self._shortcuts[backend_setting()], args, kwargs)

    def on(
        self, backend: str, *, arch: str | None = None, schedule: Any = None, stage: str | None = None
    ) -> Callable[..., Any]:
        """This kernel, bound to one back end."""
        chosen = find_backend(backend, arch, schedule, stage)
        shortcuts = self._shortcuts[chosen]
        return lambda *args, **kwargs: self._call(chosen, shortcuts, args, kwargs)

    def compile(
        self,
        signature: str | None = None,
        arch: str = "sm_90a",
        constants: Mapping[str, Any] | None = None,
        schedule: Any = None,
    ) -> Built:
        """Build one variant for a GPU, with no need for one. The signature defaults to the kernel's `example`."""
        from tkdsl.runtime.built import Built
        from tkdsl.runtime.signature import formals_of

        if (signature := self.example if signature is None else signature) is None:
            hint = f'pass one (`--sig`), or add `example="..."` to `@tk.kernel`; it lists {", ".join(self._names)}'
            raise ArgumentError(f"`{self.__name__}` needs a signature", hint=hint)
        parameters = [self._signature.parameters[name] for name in self._names]
        formals = formals_of(signature, parameters)
        _, constants = self._bind([None] * len(self._names), dict(constants or {}))
        with _compiling, report_cliffs(self.strict):
            return Built(self._parse(formals, constants, Dependencies()), formals.assumptions, arch, schedule)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The run-time arguments in order, and the constants."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as fault:
            raise ArgumentError(str(fault), hint=f"the kernel is `{self.__name__}{self._signature}`") from None
        bound.apply_defaults()
        for name in (name for name, item in bound.kwargs.items() if view_of(item, name)):
            raise ArgumentError(f"`{name}` is a compile-time constant, not an array", hint="move it before the `*`")
        return bound.args, bound.kwargs

    def _call(self, backend: Backend | None, shortcuts: Shortcuts, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outline = outline_of(args, kwargs) if backend is None or not backend.on_device else None
        if (shortcut := shortcuts.get(outline)) and (result := shortcut.take(args)) is not DECLINED:
            return result
        positional, constants = self._bind(args, kwargs)
        given = list(map(describe, positional, self._names))
        backend = self._backend_for(given, backend)
        key: Any = backend, tuple(kind_of(item, backend) for item in given), freeze(constants)
        found = self._find(key, given)
        if found is None:
            with _compiling, report_cliffs(self.strict):
                found = self._find(key, given) or self._build(key, given, constants, backend)
        variant, sizes = found
        variant.check(sizes)
        arrays_are_positional = not any(isinstance(item, View) for item in given[len(args) :])
        replay = getattr(variant.executable, "replay", None)
        if replay and outline is not None and arrays_are_positional and not variant.twins:
            if len(shortcuts) >= MOST_SHORTCUTS:
                shortcuts.clear()
            shortcut = shortcuts[outline] = Shortcut(variant, replay(variant.call(given, sizes)), args, given)
            if (result := shortcut.take(args)) is not DECLINED:
                return result
        return variant.run(given, sizes)

    def _backend_for(self, given: Sequence[Given], chosen: Backend | None) -> Backend:
        views = [(name, item.device) for name, item in zip(self._names, given) if isinstance(item, View)]
        where = [f"`{name}` is on {'the host' if device is None else f'GPU {device}'}" for name, device in views]
        for (_, device), place in zip(views, where):
            if device != views[0][1]:
                raise ArgumentError(f"{where[0]}, but {place}", hint="move all the arrays to one device")
        on_device = bool(views) and views[0][1] is not None
        backend = chosen or find_backend(os.environ.get("TKDSL_BACKEND") or default_name(on_device))
        if views and backend.on_device != on_device:
            hint = "copy the arrays to the host" if on_device else 'move the arrays to a GPU, or use `.on("sim")`'
            raise ArgumentError(f"{where[0]}, where this back end cannot reach it", hint=hint)
        return backend.for_device(views[0][1]) if on_device else backend  # type: ignore[attr-defined]

    def _find(self, key: Hashable, given: Sequence[Given]) -> tuple[Variant, dict[Any, Any]] | None:
        for variant in self._variants.get(key, ()):
            sizes = variant.formals.bind(given)
            if (
                variant.suits(sizes)
                and variant.dependencies.unchanged()
                and variant.twins == (find_twins(self._names, given, variant.written) if variant.written else {})
            ):
                return variant, sizes
        return None

    def _build(
        self, key: Hashable, given: Sequence[Given], constants: dict[str, Any], backend: Backend
    ) -> tuple[Variant, dict[Any, Any]]:
        def parsed(twins: dict[int, int]) -> Variant:
            formals, dependencies = Formals.of(self._names, given, twins, backend), Dependencies()
            return Variant(formals, dependencies, self._parse(formals, constants, dependencies), twins)

        variant = parsed({})  # only a parse tells which arguments are written
        if twins := find_twins(self._names, given, variant.written):
            variant = parsed(twins)
        sizes = variant.formals.bind(given)
        variant.check(sizes)
        variant.executable = backend.build(variant.function, variant.formals.assumptions)
        self._variants.setdefault(key, []).append(variant)
        return variant, sizes

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        function, lines = self.__tkdsl_function__, self._lines
        return parse(function, lines, formals.arguments, formals.sizes, constants, formals.assumptions, dependencies)


@overload
def kernel(function: Callable[..., Any], /, *, example: str | None = None, strict: bool = False) -> Kernel: ...
@overload
def kernel(*, example: str | None = None, strict: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, example: str | None = None, strict: bool = False) -> Any:
    """Make a function a kernel. `example` is its default signature; `strict` makes performance cliffs errors."""
    decorate = functools.partial(Kernel, example=example, strict=strict)
    return decorate if function is None else decorate(function)
