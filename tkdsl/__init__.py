"""A kernel language: sequential array programs in, scheduled kernels out."""

from math import inf, nan, pi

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
from tkdsl.language.arithmetic import (
    abs,
    astype,
    ceil,
    clip,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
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
from tkdsl.language.einsum import einsum
from tkdsl.language.joining import concatenate, repeat, stack, take_along_axis
from tkdsl.language.loops import grid, tiles
from tkdsl.language.making import arange, empty, empty_like, full, full_like, ones, ones_like, zeros, zeros_like
from tkdsl.language.neural import gelu, log_softmax, logsumexp, relu, sigmoid, silu, softmax, softplus
from tkdsl.language.products import matmul
from tkdsl.language.reducing import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from tkdsl.language.shaping import broadcast_to, reshape, swapaxes, transpose, tril, triu
from tkdsl.lowering.schedule.schedule import Schedule
from tkdsl.runtime.kernel import Kernel, kernel

__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022
    "kernel", "Kernel", "Schedule", "grid", "tiles",
    "Error", "CompileError", "ArgumentError", "BoundsError", "RaceError", "DeadlockError", "BackendError",
    "PerformanceWarning",
    "float64", "float32", "float16", "bfloat16", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
    "inf", "nan", "pi",
    "empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like", "arange",
    "where", "maximum", "minimum", "clip", "abs", "sign", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt",
    "rsqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "round", "isnan", "isinf", "isfinite", "astype",
    "sum", "prod", "max", "min", "mean", "var", "std", "argmax", "argmin", "any", "all", "logsumexp",
    "matmul", "einsum",
    "reshape", "transpose", "swapaxes", "broadcast_to", "tril", "triu",
    "concatenate", "stack", "repeat", "take_along_axis",
    "softmax", "log_softmax", "sigmoid", "relu", "silu", "gelu", "softplus",
]
# fmt: on
