"""Elementwise ops, with the dtypes in which torch computes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import inductor_prims

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, is_tensor, shape_of, value_of
from tkdsl.torch.backend.translation.casts import cast, converted, literal, wide
from tkdsl.torch.backend.translation.operands import broadcasting, rank_of
from tkdsl.torch.backend.translation.rules import aten, register, rule
from tkdsl.torch.shapes import SYMBOLIC


@helper
def divisor(x: Any) -> Any:
    """On the host, torch refuses to divide an integer by 0."""
    assert tk.all(tk.asarray(x) != 0), "ZeroDivisionError"
    return x


@helper
def fmod(a: Any, b: Any) -> Any:
    """The remainder that has the sign of `a`."""
    if tk.result_type(a, b).is_float:
        return tk.copysign(tk.abs(a) % tk.abs(b), a)
    rest = a % b
    return tk.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@helper
def truncated_quotient(a: Any, b: Any) -> Any:
    return tk.trunc(a / b) if tk.result_type(a, b).is_float else (a - fmod(a, b)) // b


@helper
def integer_power(base: Any, exponent: Any) -> Any:
    """In torch, a negative power is truncated."""
    power = base ** tk.where(exponent < 0, exponent & 1, exponent)
    return tk.where((exponent < 0) & (tk.abs(base) != 1), 0, power)


def pointwise(node: Node, text: str, args: Sequence[Any], dtypes: Sequence[Any], gives: Any) -> Formula:
    """`text` works on `args`, each converted to its one of `dtypes` and then to the dtype that the text `gives`, if
    that is a wider float."""
    operands, spelt = list(dict.fromkeys(x for x in args if isinstance(x, torch.fx.Node))), []
    numbers = sum(not is_tensor(x) for x in args)
    for item, dtype in zip(args, dtypes):
        working = gives if gives is wide(dtype) else dtype
        name = f"{{{operands.index(item)}}}" if isinstance(item, torch.fx.Node) else None
        if name and is_tensor(item):
            spelt.append(cast(converted(name, value_of(item).dtype, dtype, value_of(node).device), dtype, working))
        elif name and not dtype.is_floating_point and isinstance(value_of(item), torch.SymFloat):
            raise Untranslatable(NO_FORM)
        elif numbers == 1 < len(args) and dtype is not torch.bool and (not name or dtype is torch.int64):
            spelt.append(name or literal(item, dtype))  # it takes the dtype of the tensor that it meets
        else:
            spelt.append(cast(cast(name or literal(item, dtype), None, dtype), dtype, working))
    text = cast(text.format(*spelt), gives, value_of(node).dtype)
    return Formula(Kind.POINTWISE, text, operands, [broadcasting(x, node) for x in operands])


def _arithmetic(text: str, keeps_scalar: bool = False) -> Callable[..., Formula]:
    """Torch rounds each operand to the result's dtype, except for a scalar in some ops, and in more on a GPU."""

    def translate(node: Node, *args: Any) -> Formula:
        result = value_of(node)
        if f"{{{len(args) - 1}}}" not in text:
            raise Untranslatable(NO_FORM)
        dtypes = [result.dtype] * len(args)
        for i, item in enumerate(args):
            is_scalar = not is_tensor(item) or (result.is_cpu and all(size == 1 for size in shape_of(item)))
            if is_scalar and (result.is_cuda or (keeps_scalar and i == 1)):
                dtypes[i] = wide(result.dtype)
        return pointwise(node, text, args, dtypes, wide(result.dtype))

    return translate


def _kind(number: Any) -> Any:
    kind = type(value_of(number))
    return SYMBOLIC.get(kind, kind)


def _predicate(text: str, is_logical: bool = False) -> Callable[..., Formula]:
    def translate(node: Node, *args: Any) -> Formula:
        examples = [value_of(x) if is_tensor(x) else _kind(x)() for x in args]
        common = torch.bool if is_logical else torch.result_type(examples[0], examples[-1])
        return pointwise(node, text, args, [common] * len(args), torch.bool)

    return translate


def _scaled(text: str) -> Callable[..., Formula]:
    def translate(node: Node, a: Any, b: Any, alpha: Any = 1) -> Formula:
        if isinstance(alpha, int | float) and alpha == 1:
            return _arithmetic(text)(node, a, b)
        return _arithmetic(text.replace("{1}", "{2} * {1}"))(node, a, b, alpha)

    return translate


def _division(text: str) -> Callable[..., Formula]:
    def translate(node: Node, a: Any, b: Any) -> Formula:
        result = value_of(node)
        is_checked = result.is_cpu and not result.is_floating_point() and isinstance(b, torch.fx.Node)
        return _arithmetic(text.replace("{1}", "divisor({1})") if is_checked else text)(node, a, b)

    return translate


def _divide(node: Node, a: Any, b: Any, rounding_mode: Any = None) -> Formula:
    if rounding_mode:
        return _division("{0} // {1}" if rounding_mode == "floor" else "truncated_quotient({0}, {1})")(node, a, b)
    return _arithmetic("{0} / {1}", keeps_scalar=True)(node, a, b)


def _power(node: Node, x: Any, exponent: Any) -> Formula:
    result = value_of(node)
    if result.dtype is torch.bool:
        raise Untranslatable(NO_FORM)
    if exponent in (*range(1, 9), 0.5, -0.5):
        return _arithmetic(f"{{0}} ** {int(exponent) if exponent >= 1 else exponent}")(node, x)
    if not result.is_floating_point():
        return _arithmetic("integer_power({0}, {1})" if is_tensor(exponent) else "{0} ** {1}")(node, x, exponent)
    if exponent in (-1, -2, -3):
        return _arithmetic(f"1 / {{0}} ** {-int(exponent)}")(node, x)
    return _arithmetic("{0} ** {1}")(node, x, exponent)


def _clamp(node: Node, x: Node, min: Any = None, max: Any = None) -> Formula:
    """On the host, torch keeps the sign of a zero that meets a scalar bound of zero."""
    text, args, result = "{0}", [x], value_of(node)
    for bound, function, beyond in ((min, "maximum", "<"), (max, "minimum", ">")):
        if bound is None:
            continue
        name = f"{{{len(args)}}}"
        args.append(bound)
        may_be_zero = not is_tensor(bound) and (isinstance(bound, torch.fx.Node) or bound == 0)
        if may_be_zero and result.is_cpu and result.is_floating_point():
            text = f"tk.where({text} {beyond} {name}, {name}, {text})"
        else:
            text = f"tk.{function}({text}, {name})"
    return _arithmetic(text)(node, *args)


def _where(node: Node, *args: Any) -> Formula:
    dtype = value_of(node).dtype
    return pointwise(node, "tk.where({0}, {1}, {2})", args, [torch.bool, dtype, dtype], dtype)


def _convert(node: Node, x: Node, dtype: Any = None, **layout: Any) -> Formula:
    result = value_of(node)
    if layout.get("pin_memory"):
        raise Untranslatable(NO_FORM)
    return pointwise(node, "{0}", [x], [result.dtype], result.dtype)


def _exact(text: str) -> Callable[..., Formula]:
    """An op that works on the bits of its result's dtype."""
    return lambda node, a, b: pointwise(node, text, [a, b], [value_of(node).dtype] * 2, value_of(node).dtype)


_FUNCTIONS = """
    abs floor ceil round trunc sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf sigmoid
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
"""
_ARITHMETIC = {
    **{name: f"tk.{name}({{0}})" for name in _FUNCTIONS.split()},
    **{name: f"tk.{name}({{0}}, {{1}})" for name in ("maximum", "minimum", "atan2", "hypot", "copysign")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "{0} << {1}"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "{0} >> {1}"),
    "fmax": "tk.where(tk.isnan({1}) | ({0} > {1}), {0}, {1})",
    "fmin": "tk.where(tk.isnan({1}) | ({0} < {1}), {0}, {1})",
    "frac": "{0} - tk.trunc({0})",
    "heaviside": "tk.where({0} == 0, {1}, {0} > 0)",
    "native_dropout_backward": "{0} * {1} * {2}",
    **dict.fromkeys(("sign", "sgn"), "tk.where({0} > 0, 1, tk.where({0} < 0, -1, 0)).astype({0}.dtype)"),
    **{f"bitwise_{name}": f"{{0}} {sign} {{1}}" for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "bitwise_not": "~{0}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}

register(
    {
        **{getattr(aten, name): _arithmetic(text) for name, text in _ARITHMETIC.items()},
        **{getattr(aten, name): _predicate(f"{{0}} {sign} {{1}}") for name, sign in _COMPARISONS.items()},
        **{getattr(aten, name): _predicate(f"tk.{name}({{0}})") for name in ("isnan", "isinf", "signbit")},
        **{getattr(aten, f"logical_{name}"): _predicate(text, is_logical=True) for name, text in _LOGIC.items()},
        aten.mul: _arithmetic("{0} * {1}", keeps_scalar=True),
        aten.add: _scaled("{0} + {1}"),
        inductor_prims.fma: _arithmetic("{0} * {1} + {2}"),  # which Dynamo makes of `addcmul_` and its kin
        aten.sub: _scaled("{0} - {1}"),
        **dict.fromkeys((aten.div, aten.true_divide), _divide),
        aten.floor_divide: _division("{0} // {1}"),
        aten.remainder: _division("{0} % {1}"),
        aten.fmod: _division("fmod({0}, {1})"),
        aten.pow: _power,
        aten.nextafter: _exact("tk.nextafter({0}, {1})"),
        **dict.fromkeys((aten.clamp, aten.clamp_min), _clamp),
        aten.clamp_max: lambda node, x, max: _clamp(node, x, max=max),
        aten.relu: lambda node, x: _clamp(node, x, 0),
        aten.where.self: _where,
        **dict.fromkeys(
            (aten.clone, aten._to_copy, aten.lift_fresh_copy, torch.ops.prims.convert_element_type), _convert
        ),
    }
)


@rule(aten.copy, unread=["target"])
def _copy(node: Node, target: Node, source: Node, non_blocking: bool = False) -> Formula:
    return broadcast(node, _convert(node, source))


def broadcast(node: Node, formula: Formula) -> Formula:
    """The formula, with its result stretched to the node's shape."""
    if not rank_of(node) or any(is_tensor(x) and shape_of(x) == shape_of(node) for x in formula.operands):
        return formula
    return dataclasses.replace(formula, text=f"tk.broadcast_to({formula.text}, {{shape}})", names_sizes=True)


@helper
def check(holds: Any, message: str) -> None:
    assert tk.all(holds), message


@rule(aten._assert_async, asks_eager=False)
def _assert(node: Node, holds: Node, message: str = "an assertion failed") -> Formula:
    return Formula(Kind.CHECK, f"check({{0}}, {repr(message).replace('{', '{{').replace('}', '}}')})", [holds])
