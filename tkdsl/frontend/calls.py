"""Calls: `tk.*` functions emit ops, Python functions are inlined, and library calls on constants are evaluated."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from tkdsl.errors import CompileError, Error, Location
from tkdsl.frontend import source
from tkdsl.frontend.budget import ends_in_time
from tkdsl.frontend.constants import MISSING
from tkdsl.frontend.control_flow.loops import Looping
from tkdsl.frontend.control_flow.paths import exits
from tkdsl.frontend.expressions import from_plain_python
from tkdsl.frontend.frames import Closure, Frame, assigned_names
from tkdsl.frontend.operators import elements
from tkdsl.frontend.printing import print_at_run_time
from tkdsl.frontend.python_builtins import AT_RUN_TIME, STRUCTURAL
from tkdsl.frontend.source import Definition
from tkdsl.ir.dtypes import DType, find_dtype
from tkdsl.language import arithmetic, library, loops, suggestions
from tkdsl.language.limits import DEEPEST_INLINING, LimitExceeded
from tkdsl.language.scope import active_scope
from tkdsl.language.values import RUN_TIME, Iteration, NeedsConstant, is_constant, what

_ARRAY_LIBRARIES = ("numpy", "torch", "cupy", "jax", "scipy", "triton")
_STANDARD_LIBRARY = (os.path.dirname(inspect.__file__), "<frozen ")
_READS_CONTAINER = ("get", "items", "keys", "values", "index", "count", "copy")


def is_inlined(function: Any) -> bool:
    """Whether a call is inlined: the user's functions are, but not those of the standard library or array libraries."""
    if not isinstance(function, FunctionType):
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless the user's own file has such a name
        return not function.__code__.co_filename.startswith(_STANDARD_LIBRARY)
    return package not in _ARRAY_LIBRARIES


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


def _keyword_default(function: FunctionType, name: str) -> Any:
    return (function.__kwdefaults__ or {}).get(name, MISSING)


def _call_builtin(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as fault:
        raise _bad_call(function.__name__, signature, fault) from None
    return function(*args, **kwargs)


def _bad_call(name: str, signature: inspect.Signature, fault: TypeError) -> CompileError:
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    hint = f"it is `{name}{inspect.Signature(bare)}`"
    for theirs, ours in suggestions.KEYWORDS.items():
        if repr(theirs) in str(fault) and ours in signature.parameters:
            hint = f"write `{ours}=`; {hint}"
    return CompileError(f"bad call of `{name}`: {fault}", hint=hint)


class Parser(Looping):
    depth = 0
    returned_at: Location | None = None  # of the call that ended last
    endless: LimitExceeded | None = None

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function = getattr(function, "__tkdsl_function__", function)  # another kernel
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *args], function.keywords | kwargs)
        if isinstance(function, MethodType) and is_inlined(function.__func__):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if getattr(function, "is_builtin", False):
            return self._from_language(function, args, kwargs, _call_builtin(function, args, kwargs))
        if isinstance(function, DType):
            return _call_builtin(arithmetic.astype, args, {"dtype": function, **kwargs})
        if isinstance(function, Closure):
            name = getattr(function.definition, "name", "<lambda>")
            frame = Frame(name, function.frame.source, function.frame.function, self.scope.location, function.frame)
            return self.inline(frame, function.definition, function.defaults, function.keyword_defaults, args, kwargs)
        if is_inlined(function):
            item = self._call_python(function, args, kwargs)
            is_ours = function.__module__.startswith(library.__name__) if function.__module__ else False
            return self._from_language(function, args, kwargs, item) if is_ours else item
        if not callable(function):
            raise CompileError(
                f"{what(function)} cannot be called",
                hint="is an operator missing? `.shape`, `.size` and `.T` take no parentheses",
            )
        if is_inlined(type(function).__call__) and not isinstance(function, type):
            return self.call(function.__call__, args, kwargs)
        return self._call_native(function, args, kwargs)

    def _from_language(self, function: Any, args: list[Any], kwargs: dict[str, Any], item: Any) -> Any:
        return item if self.frame.source.is_library else self.aliases.returned(function, args, kwargs, item)

    def _call_python(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A helper on constants may use all of Python: where inlining gives no constant, it is simply called."""
        ops, emitted, refusal = self.scope.block.ops, len(self.scope.block.ops), None
        spent = self.steps, self.scope.ops_made
        try:
            item = self._inline_python(function, args, kwargs)
        except CompileError as error:
            refusal = error
        if is_constant((args, kwargs)) and (refusal or not is_constant(item)):
            with contextlib.suppress(Exception), active_scope(None):
                if not isinstance(refusal, LimitExceeded) or self._ends(refusal, lambda: function(*args, **kwargs)):
                    item, refusal = self.dependencies.call(function, args, kwargs), None
                    self.steps, self.scope.ops_made = spent
                    del ops[emitted:]
        if refusal:
            raise refusal
        return item

    def _ends(self, refusal: LimitExceeded, call: Callable[[], Any]) -> bool:
        """Whether the call terminates. Every caller up the chain sees the same refusal, so it is tried only once."""
        if refusal is not self.endless and ends_in_time(call):
            return True
        self.endless = refusal
        return False

    def _inline_python(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        text, definition = source.find(function)
        if not text.is_library:  # a notebook's `%autoreload` swaps the code of the same function
            self.dependencies.read(function, "__code__", lambda: function.__code__)
        frame = Frame(function.__name__, text, function, self.scope.location)
        return self.inline(frame, definition, *self.defaults_of(function), args, kwargs)

    def defaults_of(self, function: FunctionType) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        if positional:
            self.dependencies.read(function, "__defaults__", lambda: function.__defaults__)
        for name in keywords:  # one by one, which is quicker to check than a whole dict
            fetch = functools.partial(_keyword_default, function, name)
            self.dependencies.read(function, f"__kwdefaults__[{name!r}]", fetch)
        return positional, keywords

    def _call_native(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", type(function).__name__)
        if function is print:
            return print_at_run_time(*args, **kwargs)
        if isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, list | dict | tuple):
            if name not in _READS_CONTAINER:
                self.check_mutable(function.__self__)
            if name in ("index", "count"):
                return self.dependencies.call(function, args, kwargs)
            if name in ("extend", "update"):
                args = [self.dependencies.call(dict, [x], {}) if name == "update" else elements(x) for x in args]
            return function(*args, **kwargs)
        if function in (reversed, enumerate, zip, map, functools.reduce):
            return self._call_on_sequences(function, args, kwargs)
        if function is getattr and not isinstance(args[0], RUN_TIME):
            return self.dependencies.call(getattr, args, kwargs)
        is_foreign = str(getattr(function, "__module__", "")).startswith("triton.language")
        if not is_foreign and (is_constant((args, kwargs)) or function in STRUCTURAL or hasattr(function, "_fields")):
            unrollable = (Iteration, *RUN_TIME) if function in (tuple, list) else Iteration
            if function in (min, max, sorted) and len(args) == 1 and isinstance(kwargs.get("key"), Closure):
                args = [elements(args[0])]
            args = [elements(x) if isinstance(x, unrollable) else self._callable(x) for x in args]
            try:
                return self.dependencies.call(function, args, {key: self._callable(x) for key, x in kwargs.items()})
            except (Error, MemoryError):
                raise
            except Exception as fault:
                raise from_plain_python(fault) from fault
        if isinstance(function, Hashable) and function in AT_RUN_TIME:
            return AT_RUN_TIME[function](*args, **kwargs)
        if dtype := find_dtype(function):  # such as `np.float32(x)`
            return self.call(dtype, args, kwargs)
        ours = suggestions.public_names()
        hint = suggestions.advice_for(name, ours, "tk.") if name in ours or suggestions.has_advice(name) else None
        hint = hint or "use the `tk.*` functions, or a helper that is written with them"
        raise NeedsConstant(f"`{name}` cannot run on a kernel's arrays and sizes", hint=hint)

    def _callable(self, item: Any) -> Any:
        """Lets Python call back a function that the kernel defines, as in `sorted(xs, key=lambda x: -x)`."""
        if not isinstance(item, Closure):
            return item

        def call_back(*args: Any, **kwargs: Any) -> Any:
            return self.call(item, list(args), kwargs)

        call_back.__tkdsl_function__ = item  # type: ignore[attr-defined]
        return call_back

    def _call_on_sequences(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function is reversed and isinstance(args[0], loops.Loop):
            return loops.backwards(args[0])
        if function is reversed and isinstance(args[0], range):
            return args[0][::-1]
        if function is map:
            return [self.call(args[0], list(items), {}) for items in zip(*map(elements, args[1:]))]
        if function is functools.reduce:
            return function(lambda a, b: self.call(args[0], [a, b], {}), elements(args[1]), *args[2:])
        sequences = args[:1] if function is enumerate else args
        return list(function(*map(elements, sequences), *args[len(sequences) :], **kwargs))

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
            raise LimitExceeded(
                message, outermost, "helpers are inlined, so recursion must end on a constant condition"
            )
        signature = _signature(definition.args, defaults, keyword_defaults)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as fault:
            raise _bad_call(frame.name, signature, fault) from None
        bound.apply_defaults()
        run = functools.partial(self._run_body, frame, definition, bound.arguments)
        return run() if self.depth else self._until_locals_are_known(run)

    def _until_locals_are_known(self, parse: Callable[[], Any]) -> Any:
        """Parses the kernel again if it assigns into values. The parse that finds out misreads them, and may fail."""
        while True:
            try:
                item = parse()
            except Error:
                if not self.aliases.start_again():
                    raise
            else:
                if not self.aliases.start_again():
                    self.updated.update(self.aliases.allocations)
                    return item
            self.scope.block.ops.clear()
            self.scope.checks.ops.clear()
            self.carried_before.clear()
            self.steps = self.scope.ops_made = 0

    def _run_body(self, frame: Frame, definition: Definition, arguments: Mapping[str, Any]) -> Any:
        frame.variables, frame.definition = dict(arguments), definition
        self.depth += 1
        try:
            with self.within(frame):
                if isinstance(definition, ast.Lambda):
                    return self.evaluate(definition.body)
                frame.own_names = frozenset(assigned_names(definition.body))
                outcome = self.run(definition.body)
                self.returned_at = next((exit.location for exit in exits(outcome)), None)
                return self.finish(outcome, lambda exit: exit and exit.ending.result)
        finally:
            self.depth -= 1
