"""A kernel language: sequential array programs in, scheduled kernels out."""
# ruff: noqa: F403

import importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from tkdsl import providers as _providers  # noqa: F401  (it sets the runtime's hooks)
from tkdsl.errors import (
    ArgumentError,
    BackendError,
    BoundsError,
    CompileError,
    DeadlockError,
    Error,
    PerformanceWarning,
    RaceError,
)
from tkdsl.ir.dtypes import (
    bfloat16,
    complex64,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tkdsl.ir.dtypes import bool_ as bool
from tkdsl.language import library as _library
from tkdsl.language.arithmetic import (
    abs,
    astype,
    atan2,
    bitcast,
    ceil,
    clip,
    copysign,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    hypot,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    round,
    rsqrt,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from tkdsl.language.concatenation import concatenate, repeat, stack, take_along_axis
from tkdsl.language.creation import arange, empty, empty_like, full, full_like, ones, ones_like, zeros, zeros_like
from tkdsl.language.einsum import einsum
from tkdsl.language.gradients import stop_gradient
from tkdsl.language.indexing.loads_stores import atomic_add, atomic_cas, atomic_exchange, atomic_max, atomic_min, padded
from tkdsl.language.library import fft, linalg
from tkdsl.language.library.complex_numbers import *
from tkdsl.language.library.convolution import *
from tkdsl.language.library.creation import *
from tkdsl.language.library.dtypes import *
from tkdsl.language.library.elementary import *
from tkdsl.language.library.manipulation import *
from tkdsl.language.library.neural import *
from tkdsl.language.library.operators import *
from tkdsl.language.library.packing import *
from tkdsl.language.library.products import *
from tkdsl.language.library.random import *
from tkdsl.language.library.sorting import *
from tkdsl.language.library.sparsity import *
from tkdsl.language.library.statistics import *
from tkdsl.language.library.triangular import *
from tkdsl.language.loops import grid, tiles
from tkdsl.language.matmuls import matmul
from tkdsl.language.packed_dtypes import (
    float4_e2m1fn,
    float6_e2m3fn,
    float6_e3m2fn,
    float8_e8m0fnu,
    int2,
    int3,
    int4,
    int5,
    int6,
    int7,
    uint1,
    uint2,
    uint3,
    uint4,
    uint5,
    uint6,
    uint7,
)
from tkdsl.language.packing import unpack
from tkdsl.language.reducing import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from tkdsl.language.scanning import cumprod, cumsum, scan
from tkdsl.language.shaping import broadcast_to, reshape, swapaxes, transpose, tril, triu
from tkdsl.lowering.schedule import Schedule
from tkdsl.runtime.kernel import Kernel, kernel

if not TYPE_CHECKING:  # a type checker would take any misspelt name for an attribute

    def __getattr__(name):
        if name == "testing":  # on demand, because it imports Hypothesis, which is slow
            return importlib.import_module("tkdsl.testing")
        raise AttributeError(f"module 'tkdsl' has no attribute {name!r}")


__version__ = "0.1.0"
newaxis = None

# fmt: off
__all__ = [  # noqa: RUF022
    "kernel", "Kernel", "Schedule", "grid", "tiles",
    "Error", "CompileError", "ArgumentError", "BoundsError", "RaceError", "DeadlockError", "BackendError",
    "PerformanceWarning",
    "float64", "float32", "float16", "bfloat16", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool", "float8_e4m3fn", "float8_e5m2", "complex64",
    "int2", "int3", "int4", "int5", "int6", "int7", "uint1", "uint2", "uint3", "uint4", "uint5", "uint6", "uint7",
    "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu", "unpack",
    "padded", "atomic_add", "atomic_max", "atomic_min", "atomic_exchange", "atomic_cas", "stop_gradient",
    "inf", "nan", "pi", "e", "newaxis",
    "empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like", "arange",
    "where", "maximum", "minimum", "clip", "abs", "sign", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt",
    "rsqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "round", "isnan", "isinf", "isfinite", "astype", "bitcast",
    "log10", "atan2", "hypot", "copysign",
    "sum", "prod", "max", "min", "mean", "var", "std", "argmax", "argmin", "any", "all",
    "cumsum", "cumprod", "scan",
    "matmul", "einsum",
    "reshape", "transpose", "swapaxes", "broadcast_to", "tril", "triu",
    "concatenate", "stack", "repeat", "take_along_axis",
    "fft", "linalg",
]
# fmt: on
__all__ += [
    name for module in vars(_library).values() if module not in (fft, linalg) for name in getattr(module, "__all__", ())
]
