"""Elementwise ops, with the dtypes in which torch computes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node, is_tensor, shape_of, value_of
from tkdsl.torch.backend.translation.casts import cast, converted, literal, wide
from tkdsl.torch.backend.translation.operands import broadcasting
from tkdsl.torch.backend.translation.rules import aten, register
from tkdsl.torch.shapes import SYMBOLIC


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
            raise Untranslatable("the language saturates this conversion")
        elif numbers == 1 < len(args) and dtype is not torch.bool and (not name or dtype is torch.int64):
            spelt.append(name or literal(item, dtype))  # it takes the dtype of the tensor that it meets
        else:
            spelt.append(cast(cast(name or literal(item, dtype), None, dtype), dtype, working))
    text = cast(text.format(*spelt), gives, value_of(node).dtype)
    return Formula(Kind.POINTWISE, text, operands, [broadcasting(x, node) for x in operands])


def _arithmetic(text: str, is_elementary: bool = False, keeps_scalar: bool = False) -> Callable[..., Formula]:
    """Torch rounds each operand to the result's dtype, except for a scalar in some ops, and in more on a GPU."""

    def rule(node: Node, *args: Any) -> Formula:
        result = value_of(node)
        if f"{{{len(args) - 1}}}" not in text:
            raise Untranslatable(NO_FORM)
        if is_elementary and result.dtype is torch.float64 and result.is_cpu:
            raise Untranslatable("torch is faster in float64")
        dtypes = [result.dtype] * len(args)
        for i, item in enumerate(args):
            is_scalar = not is_tensor(item) or (result.is_cpu and all(size == 1 for size in shape_of(item)))
            if is_scalar and (result.is_cuda or (keeps_scalar and i == 1)):
                dtypes[i] = wide(result.dtype)
        return pointwise(node, text, args, dtypes, wide(result.dtype))

    return rule


def _kind(number: Any) -> Any:
    kind = type(value_of(number))
    return SYMBOLIC.get(kind, kind)


def _predicate(text: str, is_logical: bool = False) -> Callable[..., Formula]:
    def rule(node: Node, *args: Any) -> Formula:
        examples = [value_of(x) if is_tensor(x) else _kind(x)() for x in args]
        common = torch.bool if is_logical else torch.result_type(examples[0], examples[-1])
        return pointwise(node, text, args, [common] * len(args), torch.bool)

    return rule


def _scaled(text: str) -> Callable[..., Formula]:
    def rule(node: Node, a: Any, b: Any, alpha: Any = 1) -> Formula:
        if isinstance(alpha, int | float) and alpha == 1:
            return _arithmetic(text)(node, a, b)
        return _arithmetic(text.replace("{1}", "{2} * {1}"))(node, a, b, alpha)

    return rule


def _divide(node: Node, a: Any, b: Any, rounding_mode: Any = None) -> Formula:
    if rounding_mode:
        raise Untranslatable("the language rounds this division otherwise")
    return _arithmetic("{0} / {1}", keeps_scalar=True)(node, a, b)


def _power(node: Node, x: Node, exponent: Any) -> Formula:
    if exponent in (*range(1, 9), 0.5, -0.5):
        return _arithmetic(f"{{0}} ** {int(exponent) if exponent >= 1 else exponent}")(node, x)
    if exponent in (-1, -2, -3) and value_of(node).is_floating_point():
        return _arithmetic(f"1 / {{0}} ** {-int(exponent)}")(node, x)
    raise Untranslatable("torch is faster for this exponent")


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


_ELEMENTARY = {name: f"tk.{name}({{0}})" for name in "exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid".split()}  # noqa: SIM905
_ELEMENTARY["log10"] = f"tk.log({{0}}) * {1 / math.log(10)}"
_ARITHMETIC = {
    **{name: f"tk.{name}({{0}})" for name in ("abs", "floor", "ceil", "round", "sqrt", "rsqrt")},
    **{name: f"tk.{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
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
        **{getattr(aten, name): _arithmetic(text, is_elementary=True) for name, text in _ELEMENTARY.items()},
        **{getattr(aten, name): _arithmetic(text) for name, text in _ARITHMETIC.items()},
        **{getattr(aten, name): _predicate(f"{{0}} {sign} {{1}}") for name, sign in _COMPARISONS.items()},
        **{getattr(aten, name): _predicate(f"tk.{name}({{0}})") for name in ("isnan", "isinf")},
        **{getattr(aten, f"logical_{name}"): _predicate(text, is_logical=True) for name, text in _LOGIC.items()},
        aten.mul: _arithmetic("{0} * {1}", keeps_scalar=True),
        aten.add: _scaled("{0} + {1}"),
        aten.sub: _scaled("{0} - {1}"),
        **dict.fromkeys((aten.div, aten.true_divide), _divide),
        aten.pow.Tensor_Scalar: _power,
        **dict.fromkeys((aten.clamp, aten.clamp_min), _clamp),
        aten.clamp_max: lambda node, x, max: _clamp(node, x, max=max),
        aten.relu: lambda node, x: _clamp(node, x, 0),
        aten.where.self: _where,
        **dict.fromkeys((aten.clone, aten._to_copy, torch.ops.prims.convert_element_type), _convert),
    }
)
