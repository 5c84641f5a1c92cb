"""How each dtype is held in registers, and casts between them. Narrow floats are held as their 16 bits."""

from __future__ import annotations

from typing import Any

from tkdsl.backends.cpu.llvm_ir import Code, Register
from tkdsl.ir.dtypes import DType, Kind, bfloat16, bool_, float16, float32, float64


def element_of(dtype: DType) -> str:
    return {float32: "float", float64: "double", bool_: "i1"}.get(dtype) or f"i{8 * dtype.itemsize}"


def stored_element_of(dtype: DType) -> str:
    return "i8" if dtype is bool_ else element_of(dtype)


def constant(code: Code, number: Any, dtype: DType) -> Register:
    if dtype.is_narrow_float:
        return narrow(code.constant("float", number), dtype)
    return code.constant(element_of(dtype), number)


def widen(x: Register, dtype: DType) -> Register:
    """A narrow float as float32; anything else as it is."""
    if dtype is bfloat16:
        return (x.convert("zext", "i32") << 16).bitcast("float")
    if dtype is not float16:
        return x
    if _converts_halves(x.code):
        return x.bitcast("half").convert("fpext", "float")
    bits = x.convert("zext", "i32")
    moved = (bits & 0x7FFF) << 13
    magnitude = x.code.select(
        moved >= 0x0F800000, moved | 0x7F800000, (moved.bitcast("float") * 2.0**112).bitcast("i32")
    )
    return (magnitude | (bits & 0x8000) << 16).bitcast("float")


def narrow(x: Register, dtype: DType) -> Register:
    """The inverse of `widen`, rounding to nearest even."""
    if not dtype.is_narrow_float:
        return x
    if dtype is float16 and _converts_halves(x.code):
        return x.convert("fptrunc", "half").bitcast("i16")
    code, bits = x.code, x.bitcast("i32")
    if dtype is bfloat16:
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return (code.select(x.compare("uno", x), 0x7FC00000, rounded) >> 16).convert("trunc", "i16")
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (magnitude.bitcast("float") + 0.5).bitcast("i32") - 0x3F000000  # the addition does the rounding
    finite = code.intrinsic("smin", code.select(magnitude < 113 << 23, subnormal, normal), 0x7C00)
    return (code.select(x.compare("uno", x), 0x7E00, finite) | bits >> 16 & 0x8000).convert("trunc", "i16")


def _converts_halves(code: Code) -> bool:
    return code.machine.is_arm or code.machine.has("f16c")


def cast(x: Register, source: DType, target: DType) -> Register:
    if source is target:
        return x
    x = widen(x, source)
    if target is bool_:
        return x.compare("une" if source.is_float else "ne", 0)
    element = "float" if target.is_narrow_float else element_of(target)
    if target.kind is Kind.INTEGER:
        if source.is_float:
            return _saturate(x, target)
        how = "trunc" if target.itemsize < source.itemsize else "sext" if source.signed else "zext"
        return x if x.element == element else x.convert(how, element)
    if not source.is_float:
        x = x.convert("sitofp" if source.signed else "uitofp", element)
    elif source is float64:
        x = _round_to_odd(x) if target is float16 else x.convert("fptrunc", element)
    elif target is float64:
        x = x.convert("fpext", element)
    return narrow(x, target)


def _saturate(x: Register, target: DType) -> Register:
    select, (low, high) = x.code.select, target.limits
    inside = x.convert("fptosi" if target.signed else "fptoui", element_of(target))
    return select(x.compare("uno", x), 0, select(x >= float(high + 1), high, select(x <= float(low), low, inside)))


def _round_to_odd(x: Register) -> Register:
    """float64 to float32, in the way that a second rounding cannot spoil."""
    code, near = x.code, x.convert("fptrunc", "float")
    back = near.convert("fpext", "double")
    overshot = code.intrinsic("fabs", back) > code.intrinsic("fabs", x)
    truncated = near.bitcast("i32") - overshot.convert("zext", "i32")
    return (truncated | back.compare("one", x).convert("zext", "i32")).bitcast("float")
