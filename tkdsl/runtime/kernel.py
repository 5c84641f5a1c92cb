"""`@tk.kernel`."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from tkdsl.errors import ArgumentError, CompileError
from tkdsl.frontend import source
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.frontend.kernel import parse
from tkdsl.ir.core import Function
from tkdsl.lowering.schedule_files import check_origin
from tkdsl.runtime import failures, hooks
from tkdsl.runtime.arguments import Formals, holds_lists
from tkdsl.runtime.backends import DEFAULT_GPU, find_backend
from tkdsl.runtime.dispatch import Compiling, Dispatcher
from tkdsl.runtime.interop.arrays import view_of
from tkdsl.runtime.interop.torch_tensors import is_compiling

if TYPE_CHECKING:
    from tkdsl.runtime.built import Built
    from tkdsl.runtime.tuning.results import Tuning

F = TypeVar("F", bound=Callable[..., Any])
by_token: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()  # a graph can hold only strings
_serial = itertools.count()
Binding = tuple[str, str | None, Any, str | None] | None  # what `on` was given, with a schedule file already read


class Kernel(Dispatcher):
    """A function that is parsed and compiled when it is called, once for each kind of arguments."""

    _binding: Binding = None

    def __init__(self, function: Callable[..., Any], example: str | None = None, strict: bool = False) -> None:
        function = getattr(function, "__tkdsl_function__", function)
        if not isinstance(function, FunctionType):
            hint = 'write `@tk.kernel` or `@tk.kernel(example="...")` directly above a `def`'
            raise CompileError(f"a kernel must be a Python function, not `{type(function).__name__}`", hint=hint)
        if inspect.iscoroutinefunction(function):
            raise CompileError(f"the kernel `{function.__name__}` cannot be `async`", hint="use a plain `def`")
        functools.update_wrapper(self, function)
        self.__tkdsl_function__ = function
        self.example = example
        self._lines = source.lines_of(function)  # kept, because the file may be edited before the first call
        self._read_signature()
        parameters = self._signature.parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise CompileError(f"the kernel `{self.__name__}` takes `*args` or `**kwargs`", hint="name each parameter")
        super().__init__([parameter.name for parameter in self._parameters], strict=strict)
        self._for_lists: dict[Any, Any] = {}  # its plans and their stages, which all its siblings share
        self._take_token()

    def _read_signature(self) -> None:
        function = self.__tkdsl_function__
        self._defaults = _defaults_of(function)
        self._signature = inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        self._parameters = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]  # the run-time ones

    def _take_token(self) -> None:
        by_token[token := f"{self.__name__}#{next(_serial)}"] = self
        self._token = token  # only now, for another thread may look it up at once

    def __repr__(self) -> str:
        return f"<tkdsl kernel {self.__name__}{self._signature}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, as for a function, so that a model that holds kernels can be saved. A binding is made again."""
        function = self.__tkdsl_function__
        named: Any = sys.modules.get(function.__module__)
        for name in function.__qualname__.split("."):
            named = getattr(named, name, None)
        if named is self:
            return function.__qualname__
        if isinstance(named, Kernel) and named._siblings is self._siblings:
            return _rebound, (named, self._binding)
        wrapped = named if getattr(named, "__tkdsl_function__", None) is function else function
        return _rebuilt, (wrapped, self.example, self.strict, self._backward, self._binding)

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: Any) -> Kernel:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return hooks.trace_call(self._token, args, kwargs)
        return self._call(args, kwargs)

    def _call_with_lists(self, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        from tkdsl.runtime.lists.calls import call

        return call(self, args, constants)

    def _forget(self) -> None:
        self._for_lists.clear()
        super()._forget()

    def __getitem__(self, grid: Any) -> Any:
        hint = f"call it as `{self.__name__}(...)`; its grid is a loop inside it: `for m in tk.grid(tk.tiles(M)):`"
        raise ArgumentError("a kernel takes no launch sizes", hint=hint)

    def on(self, backend: str, *, arch: str | None = None, schedule: Any = None, stage: str | None = None) -> Kernel:
        """This kernel, bound to one back end."""
        if is_compiling():
            return hooks.trace_on(self._token, backend, arch, schedule, stage)  # type: ignore[return-value]
        found = find_backend(backend, arch, schedule, stage)
        check_origin(found.pins, self.__name__, found.target)
        bound = self._bound_to(found)
        if by_token[bound._token] is not bound:
            bound._binding = backend, arch, found.pins, stage
            bound._take_token()
        return bound

    def backward(self, rule: F) -> F:
        """Register this kernel's gradient, `rule(grads, outputs, *args)`, in place of the derived one.

        `outputs` is what the kernel returned, and `grads` has the same form. The rule gives a gradient, or None, for
        each argument. It also gets the constants that it names.
        """
        if not callable(rule):
            raise ArgumentError(f"a backward is a function, not `{type(rule).__name__}`", hint="put it above a `def`")
        for sibling in self._each_sibling():
            sibling._backward = rule
        return rule

    def compile(
        self,
        signature: str | None = None,
        arch: str = DEFAULT_GPU,
        constants: Mapping[str, Any] | None = None,
        schedule: Any = None,
        *,
        gradient: bool | str | Sequence[str] = False,
    ) -> Built:
        """Build one variant for a GPU, with no need for one. The signature defaults to the kernel's `example`.

        With `gradient`, build the derived backward instead: by every array of floats, or by those that it names.
        """
        from tkdsl.runtime.built import Built
        from tkdsl.runtime.signature import has_lists

        if has_lists(text := self.example if signature is None else signature):
            from tkdsl.runtime.lists.ahead_of_time import compile_signature

            bound = self.on("sim", arch=arch, schedule=schedule)
            return cast("Built", compile_signature(bound, text or "", constants or {}, _checked_gradient(gradient)))
        with self._compiling():
            backend: Any = find_backend("sim", arch, schedule)
            function, formals = self._parse_for(signature, constants or {}, _checked_gradient(gradient), backend)
            check_origin(backend.pins, function.name, backend.machine().arch)
            with failures.building(function, formals.assumptions, lambda: backend):
                return Built(function, formals.assumptions, backend.machine(), backend.pins)

    def compile_for(self, /, *args: Any, **kwargs: Any) -> Built:
        """Build the variant that this call would use on a GPU, and run nothing. Arrays may be meta tensors.

        The GPU is the one that holds the arrays, or the one that `on` named, or else an H100. `gradient=` is as for
        `compile`, unless the kernel has a parameter of that name; True means the tensors that require grad, if any do.
        """
        from tkdsl.runtime.ahead_of_time import compile_for

        gradient = "gradient" not in self._signature.parameters and kwargs.pop("gradient", False)
        positional, constants = self._bind(args, kwargs)
        if holds_lists(positional):
            from tkdsl.runtime.lists.ahead_of_time import compile_call

            return cast("Built", compile_call(self, positional, constants, _checked_gradient(gradient)))
        return compile_for(self, args, kwargs, _checked_gradient(gradient))

    def tune(self, /, *args: Any, **kwargs: Any) -> Tuning:
        """Time the scheduler's best few schedules for this call, which is not made, and use the winner from now on.

        `seconds=`, `candidates=` and `progress=` steer the search, unless the kernel has a parameter of that name.
        """
        tuning: Tuning = hooks.tune(self, args, kwargs)
        return tuning

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if list(map(id, _defaults_of(self.__tkdsl_function__))) != list(map(id, self._defaults)):
            self._read_signature()
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as fault:
            raise ArgumentError(str(fault), hint=f"the kernel is `{self.__name__}{self._signature}`") from None
        bound.apply_defaults()
        for name in (name for name, item in bound.kwargs.items() if view_of(item, name)):
            raise ArgumentError(f"`{name}` is a compile-time constant, not an array", hint="move it before the `*`")
        return bound.args, bound.kwargs

    def _parse_for(
        self, signature: str | None, constants: Mapping[str, Any], gradient: Any = False, backend: Any = None
    ) -> tuple[Function, Formals]:
        """The program for a signature (by default the example), rather than for a call; or else its backward."""
        from tkdsl.runtime.signature import formals_of

        if (signature := self.example if signature is None else signature) is None:
            hint = f'pass one (`--sig`), or add `example="..."` to `@tk.kernel`; it lists {", ".join(self._names)}'
            raise ArgumentError(f"`{self.__name__}` needs a signature", hint=hint)
        formals = formals_of(signature, self._parameters)
        _, constants = self._bind([None] * len(self._names), dict(constants))
        with Compiling.lock:
            function = self._parse(formals, constants, Dependencies())
            if gradient:
                from tkdsl.runtime.derived import backward_for_signature, wanted_parameters

                wanted = wanted_parameters(self, function, gradient)
                function = backward_for_signature(function, formals, wanted, backend)
            return function, formals

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        function, lines = self.__tkdsl_function__, self._lines
        with failures.parsing(function, lines, formals, constants):
            return parse(
                function, lines, formals.arguments, formals.sizes, constants, formals.assumptions, dependencies
            )


def _defaults_of(function: FunctionType) -> list[Any]:
    return [function.__defaults__, *itertools.chain(*(function.__kwdefaults__ or {}).items())]


def _rebound(kernel: Kernel, binding: Binding) -> Any:
    if binding is None:
        return kernel._siblings[None, None]
    backend, arch, schedule, stage = binding
    return kernel.on(backend, arch=arch, schedule=schedule, stage=stage)


def _rebuilt(function: Any, example: str | None, strict: bool, backward: Any, binding: Binding) -> Any:
    kernel = Kernel(function, example, strict)
    kernel._backward = backward
    return _rebound(kernel, binding)


@overload
def kernel(function: Callable[..., Any], /, *, example: str | None = None, strict: bool = False) -> Kernel: ...
@overload
def kernel(*, example: str | None = None, strict: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, example: str | None = None, strict: bool = False) -> Any:
    """Make a function a kernel. `example` is its default signature; `strict` makes performance warnings errors."""
    decorate = functools.partial(Kernel, example=example, strict=strict)
    return decorate if function is None else decorate(function)


def _checked_gradient(gradient: Any) -> Any:
    are_names = isinstance(gradient, Sequence) and all(isinstance(name, str) for name in gradient)
    if not (are_names or isinstance(gradient, bool | None)):
        raise ArgumentError(f"`gradient` is {gradient!r}", hint="give True, or the names of some arrays of floats")
    return gradient
