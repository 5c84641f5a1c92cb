"""Gives a kernel's 64-bit results the 32 bits that JAX's own functions would, unless `jax_enable_x64` is set."""

from __future__ import annotations

from typing import Any

import jax

from tkdsl.errors import ArgumentError
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Function, Memory, Value
from tkdsl.ir.dtypes import find_dtype
from tkdsl.ir.ops.checks import expect
from tkdsl.ir.rewrite import Rewriter


def is_too_wide(dtype: Any) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def with_narrow_results(function: Function) -> Function:
    if not any(is_too_wide(result.dtype.dtype) for result in function.body.yielded):
        return function
    function = (copier := Rewriter()).run(function)
    ending = function.body.ops.pop()
    ending.operands = [_narrowed(copier, x) if is_too_wide(x.dtype.dtype) else x for x in ending.operands]
    copier.append(ending)
    return function


def _narrowed(builder: Builder, result: Value) -> Value:
    dtype, origin = find_dtype(jax.dtypes.canonicalize_dtype(result.dtype.dtype)), [0] * result.rank
    assert dtype
    narrow = builder.cast(wide := builder.load(result, origin, result.shape), dtype)
    if not dtype.is_float:
        message = f"a result holds integers that do not fit in {dtype}, and JAX's 64-bit dtypes are not enabled"
        fits = builder.elementwise("eq", builder.cast(narrow, wide.dtype), wide)
        expect(builder, fits, message, hint="set `jax_enable_x64`", error=ArgumentError)
    memory = builder.value("alloc", [], Memory(dtype, result.shape), fill=None)
    builder.store(memory, narrow, origin, result.shape)
    return memory
