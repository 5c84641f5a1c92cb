"""Floating-point arithmetic. Approximate instructions give results at least as accurate as the hardware's."""

from __future__ import annotations

import numpy as np

from ..execution.machine import Step
from ..floats import add_for_rounding, decode, encode, exact_f64, flush, fma_f32, fma_f64, rectify, saturate
from ..ptx.opcodes import Opcode, instruction
from ..ptx.operands import Instruction
from ..ptx.types import BITS, DTYPES, F32, F64, U32, U64, Array, unpacked
from .elementwise import ArrayFunction, Formula, bind, elementwise, uniform

_ROUNDINGS = ("rn", "rz", "rm", "rp")
ROUND = "|".join(_ROUNDINGS)
_HALVES, _BRAINS = "f16|f16x2", "bf16|bf16x2"
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "mad": 3, "rcp": 1, "sqrt": 1}
_NEAREST: dict[str, ArrayFunction] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
_APPROXIMATE: dict[str, ArrayFunction] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def number_reader(type_name: str, flushes: bool) -> ArrayFunction:
    """From a register to its numbers. A packed register gives two for each thread, interleaved."""
    name = unpacked(type_name)
    dtype = DTYPES[name]
    if flushes:
        return lambda values: flush(decode(values.view(dtype), name), name)
    return lambda values: decode(values.view(dtype), name)


def on_numbers(op: Opcode, function: ArrayFunction, arity: int) -> Formula:
    """Wrap a function of numbers in the opcode's format, rounding, flushing and clamping."""
    name, mode, dtype = unpacked(op.type), op.choice(_ROUNDINGS, "rn"), DTYPES[op.type]
    flushes, saturates, rectifies = "ftz" in op, "sat" in op, "relu" in op
    read = number_reader(op.type, flushes)

    def compute(*operands: Array) -> Array:
        numbers = function(*map(read, operands))
        if saturates:
            numbers = saturate(numbers)
        if rectifies:
            numbers = rectify(numbers)
        result = encode(numbers, name, mode)
        return (encode(flush(decode(result, name), name), name) if flushes else result).view(dtype)

    return uniform(compute, op.type, arity)


def _unrounded(name: str, mode: str) -> ArrayFunction:
    """An operation on narrow floats, in float64. Products are exact; no quotient or root lands on a false tie."""
    if name in ("fma", "mad"):
        return lambda a, b, c: add_for_rounding(np.multiply(a, b, dtype=F64), c.astype(F64), mode)
    if name in ("add", "sub"):
        return lambda a, b: add_for_rounding(a.astype(F64), (b if name == "add" else -b).astype(F64), mode)
    return lambda *operands: _NEAREST[name](*operands, dtype=F64)


def _directed_f64(name: str, mode: str) -> ArrayFunction:
    def fused(a: Array, b: Array, c: Array) -> Array:
        return exact_f64("fma", mode, a, b, c)

    neutral_zero = 0.0 if mode == "rm" else -0.0
    functions: dict[str, ArrayFunction] = {
        "fma": fused,
        "mad": fused,
        "add": lambda a, b: fused(a, np.ones_like(a), b),
        "sub": lambda a, b: fused(a, np.ones_like(a), -b),
        "mul": lambda a, b: fused(a, b, np.full_like(a, neutral_zero)),
        "div": lambda a, b: exact_f64("div", mode, a, b),
        "rcp": lambda a: exact_f64("div", mode, np.ones_like(a), a),
        "sqrt": lambda a: exact_f64("sqrt", mode, a),
    }
    return functions[name]


@elementwise(
    f"add|sub|mul [{ROUND}] [ftz] [sat] f32",
    f"add|sub|mul [{ROUND}] f64",
    f"add|sub|mul [{ROUND}] [ftz] f32x2",
    f"fma {ROUND} [ftz] f32x2",
    f"add|sub|mul [rn] [ftz] [sat] {_HALVES}",
    f"add|sub|mul [rn] {_BRAINS}",
    f"fma|mad {ROUND} [ftz] [sat] f32",
    f"fma rn [ftz] [sat|relu] {_HALVES}",
    f"fma rn [relu] {_BRAINS}",
    f"div|rcp|sqrt {ROUND} [ftz] f32",
    f"fma|mad|div|rcp|sqrt {ROUND} f64",
)
def arithmetic(op: Opcode) -> Formula:
    mode, arity = op.choice(_ROUNDINGS, "rn"), _ARITY[op.name]
    if op.type in ("f32", "f32x2", "f64") and mode == "rn":
        native = _NEAREST.get(op.name, fma_f64 if op.type == "f64" else fma_f32)
        is_plain = op.type != "f32x2" and "ftz" not in op and "sat" not in op
        return uniform(native, op.type, arity) if is_plain else on_numbers(op, native, arity)
    if op.type == "f64":
        return uniform(_directed_f64(op.name, mode), "f64", arity)
    return on_numbers(op, _unrounded(op.name, mode), arity)


@elementwise("div approx|full [ftz] f32")
def approximate_division(op: Opcode) -> Formula:
    if "full" in op:
        return on_numbers(op, np.divide, 2)
    # This one multiplies by a reciprocal, which underflows to zero for the largest divisors.
    return on_numbers(op, lambda a, b: np.where(np.abs(b) > 2.0**126, a * (0 / b), a / b), 2)


@elementwise(
    "ex2|lg2|sin|cos|rcp|sqrt|rsqrt approx [ftz] f32",
    f"tanh approx f32|{_HALVES}|{_BRAINS}",
    f"ex2 approx {_HALVES}",
    f"ex2 approx ftz {_BRAINS}",
    "rsqrt approx f64",
)
def approximate(op: Opcode) -> Formula:
    function = _APPROXIMATE[op.name]
    if op.spelling == "ex2.approx.ftz.f32":  # hot in softmax, and a subnormal argument gives 1 either way
        return uniform(lambda a: flush(function(a), "f32"), "f32", 1)
    return on_numbers(op, function, 1)


@elementwise("rcp|rsqrt approx ftz f64")
def coarse_f64(op: Opcode) -> Formula:
    """These read, and produce, only the upper 32 bits."""

    def upper(numbers: Array) -> Array:
        return flush((numbers.view(U64) >> 32 << 32).view(F64), "f64")

    return uniform(lambda a: np.where(np.isnan(a), a, upper(_APPROXIMATE[op.name](upper(a)))), "f64", 1)


@elementwise(f"abs|neg [ftz] f32|{_HALVES}", f"abs|neg f64|{_BRAINS}")
def sign(op: Opcode) -> Formula:
    if "ftz" in op:
        return on_numbers(op, np.abs if op.name == "abs" else np.negative, 1)
    bits = BITS[op.type]
    signs = 0x80008000 if op.type.endswith("x2") else 1 << bits - 1
    return uniform((lambda a: a ^ signs) if op.name == "neg" else (lambda a: a & (2**bits - 1 - signs)), f"b{bits}", 1)


@elementwise("copysign f32|f64")
def copy_sign(op: Opcode) -> Formula:
    return uniform(lambda sign, magnitude: np.copysign(magnitude, sign), op.type, 2)


@instruction("min|max [ftz] [NaN] f32")
def extremum_of_two_or_three(ins: Instruction) -> Step:
    of_two = extremum(ins.opcode)
    of_three = uniform(lambda a, b, c: of_two.function(of_two.function(a, b), c), "f32", 3)
    return bind(ins, of_three if len(ins.operands) == 4 else of_two)


@elementwise(
    f"min|max [ftz] [NaN] {_HALVES}",
    f"min|max [ftz] [NaN] xorsign abs f32|{_HALVES}",
    f"min|max [NaN] {_BRAINS}",
    f"min|max [NaN] xorsign abs {_BRAINS}",
    "min|max f64",
)
def extremum(op: Opcode) -> Formula:
    is_max = op.name == "max"
    choose: ArrayFunction = (np.maximum if is_max else np.minimum) if "NaN" in op else (np.fmax if is_max else np.fmin)
    # -0 counts as less than +0, which NumPy leaves open.
    merge_zeros: ArrayFunction = np.bitwise_and if is_max else np.bitwise_or

    def ordered(a: Array, b: Array) -> Array:
        result: Array = choose(a, b)
        if np.count_nonzero(result) == len(result):
            return result
        bits = U32 if a.dtype == F32 else U64
        merged: Array = merge_zeros(a.view(bits), b.view(bits))
        return np.where(a == b, merged.view(a.dtype), result)

    def by_magnitude(a: Array, b: Array) -> Array:
        magnitude: Array = choose(np.abs(a), np.abs(b))
        return np.where(np.signbit(a) != np.signbit(b), -magnitude, magnitude)

    if "xorsign" in op:
        return on_numbers(op, by_magnitude, 2)
    return uniform(ordered, op.type, 2) if op.type in ("f32", "f64") and "ftz" not in op else on_numbers(op, ordered, 2)


@elementwise("testp finite|infinite|number|notanumber|normal|subnormal f32|f64")
def classify(op: Opcode) -> Formula:
    tests: dict[str, ArrayFunction] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & (flush(a, op.type) == a),  # PTX counts zeros as normal
        "subnormal": lambda a: np.isfinite(a) & (flush(a, op.type) != a),
    }
    return Formula(tests[op.choice(tests)], "pred", [op.type])
