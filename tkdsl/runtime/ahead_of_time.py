"""`kernel.compile_for`: builds what a call would run on a GPU, from arguments that need have no memory."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tkdsl.backends.cuda.backend import GpuBackend
from tkdsl.backends.cuda.launch.array_libraries import is_torch
from tkdsl.backends.interface import View, row_major
from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.errors import ArgumentError
from tkdsl.ir.core import Block, Value
from tkdsl.ir.ops import is_pure
from tkdsl.lowering.autodiff import NotDifferentiable, differentiate
from tkdsl.runtime import failures
from tkdsl.runtime.arguments import Given, describe
from tkdsl.runtime.backends import DEFAULT_GPU, chip_of, find_backend
from tkdsl.runtime.built import Built
from tkdsl.runtime.derived import Program, wanted_parameters
from tkdsl.runtime.dispatch import Dispatcher, Found
from tkdsl.runtime.interop.elements import supported_dtype
from tkdsl.runtime.tuning.records import tuned
from tkdsl.runtime.variants import Variant

APART = 1 << 48  # bytes between the made-up addresses of two arrays, which lie above all real ones


def compile_for(kernel: Dispatcher, args: Sequence[Any], kwargs: dict[str, Any], gradient: Any) -> Built:
    with kernel._compiling():
        variant, backend = parse_call(kernel, args, kwargs, gradient)
        function, assumptions = variant.function, variant.formals.assumptions
        with failures.building(function, assumptions, lambda: backend):
            return Built(function, assumptions, backend.machine(), tuned(backend, function, assumptions).pins)


def parse_call(kernel: Dispatcher, args: Sequence[Any], kwargs: dict[str, Any], gradient: Any) -> tuple[Variant, Any]:
    """The program that the call would build, and its back end."""
    args, constants = kernel._bind(args, kwargs)
    given, backend = _described(kernel, args)
    tracked = [name for name, item in zip(kernel._names, args) if is_torch(item) and item.requires_grad]
    chip = chip_of(backend)
    if gradient:
        variant, sizes = _previewed(kernel, given, constants)
        wanted = wanted_parameters(kernel, variant.function, tracked if gradient is True and tracked else gradient)
        backward = differentiate(variant.function, wanted, None, variant.formals.assumptions, chip).backward
        given = [given[i] for i in variant.sources]
        given += _stand_ins(backward.parameters[len(given) :], variant, sizes, len(args))
        kernel, constants = Program(backward, f"{kernel.__name__}_backward", kernel, variant, None), {}
    elif tracked and sys.modules["torch"].is_grad_enabled() and not kernel._backward:
        variant, _ = _previewed(kernel, given, constants)
        with contextlib.suppress(NotDifferentiable):  # Otherwise the call also saves statistics for its backward.
            wanted = [variant.sources.index(kernel._names.index(name)) for name in tracked]
            forward = differentiate(variant.function, wanted, None, variant.formals.assumptions, chip).forward
            given = [given[i] for i in variant.sources]
            kernel, constants = Program(forward, f"{kernel.__name__}_forward", kernel, variant, None), {}
    backend = replace(backend, pins=()) if gradient else backend  # A schedule is for the forward's loops.
    return kernel._checked(given, constants, backend)[0], backend


def _previewed(kernel: Dispatcher, given: Sequence[Given], constants: dict[str, Any]) -> Found:
    """A variant of this very call, since a gradient is planned for the sizes that its variant was parsed for."""
    variant, sizes = kernel._parsed(given, constants, None)
    variant.check(sizes)
    return variant, sizes


def _described(kernel: Dispatcher, args: Sequence[Any]) -> tuple[list[Given], Any]:
    storages: list[int] = []
    metas = [meta_view(item, name, storages) for item, name in zip(args, kernel._names)]
    real = [None if meta else describe(item, name) for meta, item, name in zip(metas, args, kernel._names)]
    return [meta or item for meta, item in zip(metas, real)], backend_to_build_for(kernel, real, kernel._names)


def backend_to_build_for(kernel: Dispatcher, real: Sequence[Given], names: Sequence[str]) -> Any:
    """That of the GPU that the real arrays are on, or else of the one that the kernel is bound to."""
    if kernel._backend and not isinstance(kernel._backend, GpuBackend):
        hint = f'use `{kernel.__name__}.compile_for(...)`, or `.on("sim", arch=...)` for another GPU'
        raise ArgumentError("`compile_for` builds for a GPU, and this kernel is bound to another back end", hint=hint)
    if any(isinstance(item, View) and item.device is not None for item in real):
        return kernel._backend_for(real, kernel._backend or find_backend("cuda"), names)
    return kernel._backend or find_backend("sim", DEFAULT_GPU)


def meta_view(item: Any, name: str, storages: list[int]) -> View | None:
    """None unless `item` has no memory. Views of one storage keep their offsets, and so their alignment and overlap."""
    if isinstance(item, View):
        return item
    if not is_torch(item) or item.layout is not sys.modules["torch"].strided or item.is_nested:
        return None
    if (storage := item.untyped_storage()).device.type != "meta":
        return None
    storages.append(storage._cdata)
    dtype = supported_dtype(item.dtype, name)
    pointer = (1 + storages.index(storage._cdata)) * APART + int(item.storage_offset()) * dtype.itemsize
    return View(item, pointer, dtype, tuple(map(int, item.shape)), tuple(map(int, item.stride())))


def _stand_ins(arrays: Sequence[Value], variant: Variant, sizes: dict[Value, Any], taken: int) -> list[View]:
    """Contiguous views with these arrays' shapes in this call. The first `taken` addresses may be in use."""
    known, views = Evaluator(sizes), []
    for op in variant.function.body.ops:
        if is_pure(op) and not op.result.rank:
            with contextlib.suppress(KeyError):  # it depends on data
                known.run(Block(ops=[op]))
    for place, array in enumerate(arrays, 1 + taken):
        shape = tuple(map(known.measure, array.shape))
        views.append(View(None, place * APART, array.dtype, shape, row_major(shape)))
    return views
