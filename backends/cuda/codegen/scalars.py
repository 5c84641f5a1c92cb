"""C expressions for numbers, sizes and elementwise ops."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tkdsl.ir import dtypes
from tkdsl.ir.dtypes import DType, Kind, bool_, float32, float64, int32, int64
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.sizes import Atom, Size, Symbol, at_most, bounds, constant, of_atom, symbols, terms

C_TYPES = {
    float64: "double",
    float32: "float",
    dtypes.float16: "half",
    dtypes.bfloat16: "bfloat16",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.int8: "signed char",
    dtypes.int16: "short",
    int32: "int",
    int64: "int64",
    dtypes.uint8: "unsigned char",
    dtypes.uint16: "unsigned short",
    dtypes.uint32: "unsigned",
    dtypes.uint64: "uint64",
    bool_: "bool",
}
_ROUNDED = {dtypes.float16: "h", float32: "f", float64: "d"}  # `__fmul_rn` and the like never become FMAs.
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_FLOAT64 = {"abs": "fabs", "round": "rint", "floordiv": "float_floor_div", "mod": "float_mod"}
_FLOAT64 |= {"maximum": "maximum64", "minimum": "minimum64"}
_FLOAT32 = _FLOAT64 | {"abs": "fabsf", "round": "rintf", "maximum": "maximum", "minimum": "minimum"}
_FLOAT32 |= {"reciprocal": "reciprocal"}
_FLOAT32 |= {"exp": "fast_exp", "exp2": "fast_exp2", "erf": "fast_erf", "log": "fast_log", "log2": "fast_log2"}
_INTEGER = {"floordiv": "floor_div", "mod": "floor_mod", "maximum": "greatest", "minimum": "least"}
_INTEGER |= {"shl": "shift_left", "shr": "shift_right"}


def grouped(code: str) -> str:
    """In parentheses, unless it is a single name, number, call or subscript."""
    skeleton = code
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", skeleton)) != skeleton:
        skeleton = shorter
    return code if re.fullmatch(r"[\w.]*(<[\w, ]+>)?", skeleton) else f"({code})"


def converted(code: str, dtype: DType) -> str:
    name = C_TYPES[dtype]
    return f"({name}){grouped(code)}" if " " in name else f"{name}({code})"


def literal(number: Any, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if number else "false"
    if dtype.kind is Kind.INTEGER:
        text = f"{number + 1} - 1" if number == dtype.limits[0] < 0 else f"{number}{'' if dtype.signed else 'u'}"
        return text if dtype is int32 else converted(text, dtype)
    if not math.isfinite(number):
        text = "INF - INF" if math.isnan(number) else "-INF" if number < 0 else "INF"
    elif dtype is float64:
        return repr(float(number))
    else:
        text = f"{np.float32(number)!s}f"
    return text if dtype is float32 else converted(text, dtype)


def cast(code: str, source: DType, target: DType) -> str:
    if source.is_float8 and target is dtypes.float16:
        return f"{grouped(code)}.widened()"
    if source.kind is Kind.INTEGER and source.itemsize == 1 and target.is_float:
        source = target if target is dtypes.float16 else float32
        code = f"byte_to_{C_TYPES[source]}({code})"
    if source.is_narrow_float and source is not target:
        code, source = f"float({code})", float32
    if source is target:
        return code
    if target is bool_:
        return f"{grouped(code)} != 0"
    if source.is_float and target.kind is Kind.INTEGER:
        return f"saturate({code}, {', '.join(literal(limit, target) for limit in target.limits)})"
    direct = source is float32 or (source, target) == (float64, dtypes.float16)
    return converted(f"float({code})" if target.is_narrow_float and not direct else code, target)


def pointwise(name: str, operands: Sequence[str], source: DType, target: DType) -> str:
    """Any elementwise op but a mask. `source` is the dtype of its first operand."""
    if name == "cast":
        return cast(operands[0], source, target)
    if name == "bitcast":
        return f"bit_cast<{C_TYPES[target]}>({converted(operands[0], source)})"
    if name == "where":
        return "{} ? {} : {}".format(*map(grouped, operands))
    return elementwise(name, operands, source)


def elementwise(name: str, operands: Sequence[str], dtype: DType) -> str:
    """`dtype` is that of the operands."""
    if dtype in _ROUNDED and name in ("add", "sub", "mul"):
        return f"__{_ROUNDED[dtype]}{name}_rn({', '.join(operands)})"
    if dtype.is_narrow_float:
        wide = elementwise(name, [f"float({code})" for code in operands], float32)
        return wide if ELEMENTWISE[name].compares else converted(wide, dtype)
    if dtype.kind is Kind.INTEGER and name in ("add", "sub", "mul", "neg", "abs"):
        return _wrapping(name, operands, dtype)
    if name in INFIX:
        code = f" {INFIX[name]} ".join(map(grouped, operands))
    elif name in ("neg", "not"):
        code = ("-" if name == "neg" else "!" if dtype is bool_ else "~") + grouped(operands[0])
    else:
        table, suffix = (_FLOAT32, "f") if dtype is float32 else (_FLOAT64, "") if dtype is float64 else (_INTEGER, "")
        code = f"{table.get(name, name + suffix)}({', '.join(operands)})"
    return converted(code, dtype) if dtype.itemsize < 4 and not ELEMENTWISE[name].compares else code


def floats(first: str, second: str) -> str:
    return f"floats({first})" if first == second else f"floats({first}, {second})"


def paired(name: str, operands: Sequence[str], attributes: Mapping[str, Any], register: str) -> str:
    """An elementwise op on two float32 at once, of which the first is in this `register` of its tile."""
    if name not in ("exp", "exp2"):
        return f"{name}2({', '.join(operands)})"
    x = f"mul2({operands[0]}, floats({literal(math.log2(math.e), float32)}))" if name == "exp" else operands[0]
    if share := attributes.get("polynomial"):
        return f"mixed_exp2<{share}, {attributes['degree']}>({x}, {grouped(register)} / 2)"
    return f"fast_exp2_of_both({x})"


def multiply_add(a: str, b: str, c: str, dtype: DType) -> str:
    if dtype in (float32, float64):
        return elementwise("fma", [a, b, c], dtype)
    return elementwise("add", [c, elementwise("mul", [a, b], dtype)], dtype)


def _wrapping(name: str, operands: Sequence[str], dtype: DType) -> str:
    """Signed overflow is undefined in C, so work in the unsigned type."""
    first, *rest = (converted(code, dtypes.UNSIGNED[max(dtype.itemsize, 4)]) for code in operands)
    if name == "abs":
        return converted(f"{grouped(operands[0])} < 0 ? 0u - {first} : {first}", dtype) if dtype.signed else operands[0]
    return converted(f"{first} {INFIX[name]} {rest[0]}" if rest else f"0u - {first}", dtype)


def fits_int(size: Size) -> bool:
    low, high = bounds(size)
    return bool(int32.limits[0] <= low and high <= int32.limits[1])


def size_code(size: Size, name: Callable[[Symbol], str]) -> str:
    """In 32 bits as far as the ranges of the partial sums allow."""
    ordered = sorted(terms(size), key=lambda term: term[1] < 0)
    parts: list[tuple[Size, bool, str]] = []
    for atom, k in ordered:
        code = _atom_code(atom, name)
        if abs(k) != 1:
            code = f"{grouped(code)} * {abs(k)}{'' if fits_int(of_atom(atom) * abs(k)) else 'll'}"
        parts.append((of_atom(atom) * k, k < 0, code))
    if (offset := constant(size)) or not parts:
        leads = offset > 0 and parts and parts[0][1]  # Write `5 - x`, not `-x + 5`.
        parts.insert(0 if leads else len(parts), (offset, offset < 0, str(abs(offset))))
    (total, negative, text), *rest = parts
    text = f"-{grouped(text)}" if negative else text
    for part, negative, code in rest:
        widen = fits_int(total) and fits_int(part) and not fits_int(total + part)
        text = f"{f'int64({text})' if widen else text} {'-' if negative else '+'} {code}"
        total += part
    return text


def least(codes: Sequence[str]) -> str:
    return f"least({codes[0]}, {least(codes[1:])})" if len(codes) > 1 else codes[0]


def _atom_code(atom: Atom, name: Callable[[Symbol], str]) -> str:
    if isinstance(atom, Symbol):
        return name(atom)
    codes = [size_code(part, name) for part in atom.arguments]
    if atom.operator == "min":
        return least(codes)
    (a, b), (left, right) = atom.arguments, codes
    if atom.operator == "mul":
        return f"{grouped(left) if fits_int(of_atom(atom)) else f'int64({left})'} * {grouped(right)}"
    if isinstance(b, int) and b > 0 and b & (b - 1) == 0:
        return f"({grouped(left)} >> {b.bit_length() - 1})"
    if fits_int(a) and fits_int(b) and not all(fits_int(symbol.size) for symbol in symbols(b)):
        right = f"int({right})"  # A 64-bit division would be a call.
    return f"{grouped(left)} / {grouped(right)}" if at_most(0, a) and at_most(1, b) else f"floor_div({left}, {right})"
