"""Calls: the language's functions run, Python functions are inlined, and constant library calls are just made."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.frontend import source
from tkdsl.frontend.control import ControlFlow
from tkdsl.frontend.frames import Closure, Frame, assigned_names
from tkdsl.frontend.python_builtins import AT_RUN_TIME, STRUCTURAL, elements
from tkdsl.frontend.source import Definition
from tkdsl.ir.dtypes import DType
from tkdsl.language import arithmetic, loops
from tkdsl.language.values import is_constant, what

DEEPEST_INLINING = 32
_FOREIGN = frozenset({*sys.stdlib_module_names, "numpy", "torch", "cupy", "jax", "scipy", "triton"}) - {"__main__"}
_READS_CONTAINER = ("get", "items", "keys", "values", "index", "count", "copy")


def _is_foreign(function: Any) -> bool:
    module = (getattr(function, "__module__", None) or "numpy").partition(".")[0]
    return module in _FOREIGN and module in sys.modules


def _signature(arguments: ast.arguments, defaults: tuple[Any, ...], keywords: dict[str, Any]) -> inspect.Signature:
    new, empty = inspect.Parameter, inspect.Parameter.empty
    positional = [(a, new.POSITIONAL_ONLY) for a in arguments.posonlyargs]
    positional += [(a, new.POSITIONAL_OR_KEYWORD) for a in arguments.args]  # type: ignore[misc]
    padded = [empty] * (len(positional) - len(defaults)) + list(defaults)
    parameters = [new(a.arg, kind, default=default) for (a, kind), default in zip(positional, padded)]
    parameters += [new(arguments.vararg.arg, new.VAR_POSITIONAL)] if arguments.vararg else []
    parameters += [new(a.arg, new.KEYWORD_ONLY, default=keywords.get(a.arg, empty)) for a in arguments.kwonlyargs]
    parameters += [new(arguments.kwarg.arg, new.VAR_KEYWORD)] if arguments.kwarg else []
    return inspect.Signature(parameters)


class Parser(ControlFlow):
    depth = 0

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function = getattr(function, "__tkdsl_function__", function)  # another kernel
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *args], function.keywords | kwargs)
        if isinstance(function, MethodType) and not _is_foreign(function):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if getattr(function, "is_builtin", False):
            return function(*args, **kwargs)
        if isinstance(function, DType):
            return arithmetic.astype(args[0], function)
        if isinstance(function, Closure):
            name = getattr(function.definition, "name", "<lambda>")
            frame = Frame(name, function.frame.source, function.frame.function, self.scope.location, function.frame)
            return self.inline(frame, function.definition, function.defaults, function.keyword_defaults, args, kwargs)
        if isinstance(function, FunctionType) and not _is_foreign(function):
            return self._call_python(function, args, kwargs)
        return self._call_native(function, args, kwargs)

    def _call_python(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        emitted = len(self.scope.block.ops)
        try:
            text, definition = source.find(function)
            frame = Frame(function.__name__, text, function, self.scope.location)
            return self.inline(
                frame, definition, function.__defaults__ or (), function.__kwdefaults__ or {}, args, kwargs
            )
        except CompileError as refusal:
            if not is_constant((args, kwargs)) or len(self.scope.block.ops) > emitted:
                raise
            try:  # a helper on constants may use all of Python
                return function(*args, **kwargs)
            except Exception:
                raise refusal from None

    def _call_native(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", type(function).__name__)
        if not callable(function):
            raise CompileError(f"{what(function)} cannot be called", hint="is an operator missing?")
        if function is print:
            raise CompileError("`print` is not supported in a kernel", hint="return the value, and print it outside")
        if isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, list | dict | tuple):
            if name not in _READS_CONTAINER:
                self.check_mutable(function.__self__)
            return function(*args, **kwargs)
        if function in (reversed, enumerate, zip):
            if function is reversed and isinstance(args[0], loops.Loop):
                return loops.backwards(args[0])
            if function is reversed and isinstance(args[0], range):
                return args[0][::-1]
            sequences = args[:1] if function is enumerate else args
            return list(function(*map(elements, sequences), *args[len(sequences) :], **kwargs))
        if function is map:
            return [self.call(args[0], list(items), {}) for items in zip(*map(elements, args[1:]))]
        if is_constant((args, kwargs)) or function in STRUCTURAL or hasattr(function, "_fields"):
            return function(*args, **kwargs)
        if function in AT_RUN_TIME:
            return AT_RUN_TIME[function](*args, **kwargs)
        ours = name in sys.modules["tkdsl"].__all__
        hint = f"use `tk.{name}`" if ours else "use the `tk.*` functions, or a helper that is written with them"
        raise CompileError(f"`{name}` cannot run on a kernel's arrays and sizes", hint=hint)

    def inline(
        self,
        frame: Frame,
        definition: Definition,
        defaults: tuple[Any, ...],
        keyword_defaults: dict[str, Any],
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if self.depth == DEEPEST_INLINING:
            message = f"calls nest more than {DEEPEST_INLINING} deep"
            outermost = self.scope.location and self.scope.location.chain()[0]
            raise CompileError(message, outermost, "helpers are inlined, so recursion must end on a constant condition")
        try:
            bound = _signature(definition.args, defaults, keyword_defaults).bind(*args, **kwargs)
        except TypeError as fault:
            raise CompileError(f"bad call of `{frame.name}`: {fault}") from None
        bound.apply_defaults()
        frame.variables = dict(bound.arguments)
        self.depth += 1
        try:
            with self.within(frame):
                if isinstance(definition, ast.Lambda):
                    return self.evaluate(definition.body)
                frame.own_names = frozenset(assigned_names(definition.body))
                left = self.run(definition.body)
                return left and left.item
        finally:
            self.depth -= 1
