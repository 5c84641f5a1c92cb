"""What each ATen op is in the language. Composite ones have been decomposed into these."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from tkdsl.ir.dtypes import find_dtype
from tkdsl.torch.backend import pooling
from tkdsl.torch.backend.casts import cast, converted, literal, wide
from tkdsl.torch.backend.eager import eager_results
from tkdsl.torch.backend.formulas import AxisMap, Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node, formula_of, hint_of, is_tensor, shape_of, spell, symbols_in, value_of
from tkdsl.torch.shapes import SYMBOLIC

aten = torch.ops.aten


def is_supported(tensor: Any) -> bool:
    dtype = find_dtype(str(tensor.dtype).removeprefix("torch."))
    is_plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_neg()
    is_reachable = tensor.device.type == "cpu" or (tensor.device.type == "cuda" and not torch.version.hip)
    has_formulas = dtype and not dtype.is_float8 and not tensor.is_complex()
    return bool(has_formulas and is_plain and is_reachable and all(map(hint_of, tensor.shape)))


def translate_all(graph: Any, symbols: Collection[Any]) -> tuple[dict[Node, Formula], dict[Node, str]]:
    """The formula of each op that has one, and for each of the others, why not."""
    formulas, reasons = {}, {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        try:
            formulas[node] = _translate(node, symbols)
        except Untranslatable as refusal:
            reasons[node] = str(refusal)
    return formulas, reasons


def rule_for(op: Any) -> Callable[..., Formula] | None:
    return _RULES.get(op) or _RULES.get(getattr(op, "overloadpacket", None))


def _translate(node: Node, symbols: Collection[Any]) -> Formula:
    if (rule := rule_for(node.target)) is None or not is_tensor(node):
        raise Untranslatable("the back end has no formula for this op")
    tensors = [value_of(item) for item in (node, *node.all_input_nodes) if is_tensor(item)]
    if not all(map(is_supported, tensors)) or len({tensor.device for tensor in tensors}) > 1:
        raise Untranslatable("a tensor is empty, or of another dtype, layout or device")
    try:
        inspect.signature(rule).bind(node, *node.args, **node.kwargs)
    except TypeError:
        raise Untranslatable("the back end has no formula for this form of the op") from None
    formula = rule(node, *node.args, **node.kwargs)
    sized = [item for item in (node, *node.all_input_nodes) if is_tensor(item) or item not in formula.operands]
    if not all(symbol in symbols for item in sized for symbol in symbols_in(item)):
        raise Untranslatable("a size depends on data")
    if not formula.is_view and rule is not _arange:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        if eager_results(node.target, args, kwargs) is None:
            raise Untranslatable("eager refuses these arguments, or has to check them")
    return formula


def _size(size: Any) -> str:
    return spell(formula_of(size))


def _rank(node: Node) -> int:
    return value_of(node).dim() if is_tensor(node) else 0


def _broadcasting(operand: Node, result: Node) -> AxisMap:
    return range(_rank(result) - _rank(operand), _rank(result))


def _pointwise(node: Node, text: str, args: Sequence[Any], dtypes: Sequence[Any], gives: Any) -> Formula:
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
    return Formula(Kind.POINTWISE, text, operands, [_broadcasting(x, node) for x in operands])


def _arithmetic(text: str, is_elementary: bool = False, keeps_scalar: bool = False) -> Callable[..., Formula]:
    """Torch rounds each operand to the result's dtype, except for a scalar in some ops, and in more on a GPU."""

    def rule(node: Node, *args: Any) -> Formula:
        result = value_of(node)
        if f"{{{len(args) - 1}}}" not in text:
            raise Untranslatable("the back end has no formula for this form of the op")
        if is_elementary and result.dtype is torch.float64 and result.is_cpu:
            raise Untranslatable("torch is faster in float64")
        dtypes = [result.dtype] * len(args)
        for i, item in enumerate(args):
            is_scalar = not is_tensor(item) or (result.is_cpu and all(size == 1 for size in shape_of(item)))
            if is_scalar and (result.is_cuda or (keeps_scalar and i == 1)):
                dtypes[i] = wide(result.dtype)
        return _pointwise(node, text, args, dtypes, wide(result.dtype))

    return rule


def _kind(number: Any) -> Any:
    kind = type(value_of(number))
    return SYMBOLIC.get(kind, kind)


def _predicate(text: str, is_logical: bool = False) -> Callable[..., Formula]:
    def rule(node: Node, *args: Any) -> Formula:
        examples = [value_of(x) if is_tensor(x) else _kind(x)() for x in args]
        common = torch.bool if is_logical else torch.result_type(examples[0], examples[-1])
        return _pointwise(node, text, args, [common] * len(args), torch.bool)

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
    return _pointwise(node, "tk.where({0}, {1}, {2})", args, [torch.bool, dtype, dtype], dtype)


def _convert(node: Node, x: Node, dtype: Any = None, **layout: Any) -> Formula:
    result = value_of(node)
    if layout.get("pin_memory"):
        raise Untranslatable("the back end has no formula for this form of the op")
    return _pointwise(node, "{0}", [x], [result.dtype], result.dtype)


def _fill(node: Node, number: Any) -> Formula:
    scalar = _pointwise(node, "{0}", [number], [value_of(node).dtype], value_of(node).dtype)
    text = f"tk.broadcast_to({scalar.text}, {{shape}})" if _rank(node) else scalar.text
    return Formula(Kind.POINTWISE, text, scalar.operands, scalar.axes, names_sizes=_rank(node) > 0)


def _arange(node: Node, start: Any, end: Any = None, step: Any = 1, **options: Any) -> Formula:
    start = 0 if end is None else start
    if not all(isinstance(value_of(bound), int | torch.SymInt) for bound in (start, step)):
        raise Untranslatable("the language counts in integers")
    if value_of(node).dtype in (torch.bool, torch.uint16, torch.uint32, torch.uint64):
        raise Untranslatable("eager refuses these arguments, or has to check them")
    text = f"tk.arange({spell(shape_of(node)[0])}) * ({_size(step)}) + ({_size(start)})"
    text = text.replace(" * (1)", "").replace(" + (0)", "")
    return Formula(Kind.POINTWISE, cast(text, torch.int64, value_of(node).dtype), (), names_sizes=True)


def _axes(x: Node, dim: Any) -> tuple[int, ...]:
    if not (rank := _rank(x)):
        raise Untranslatable("the tensor has no axis")
    return tuple(sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))))


def _summand(x: Node, result: Any, working: Any) -> str:
    return cast(converted("{0}", value_of(x).dtype, result, value_of(x).device), result, working)


def _from_zero(total: str, x: Node, result: Any) -> str:
    """Torch's sums start from 0, so they never give -0."""
    return (
        f"({total} + 0)" if result.is_floating_point and x.target not in (aten.exp.default, aten.abs.default) else total
    )


def _is_widened_float32(x: Node) -> bool:
    is_converted = x.target is aten._to_copy.default and value_of(x).dtype is torch.float64
    return bool(is_converted and wide(value_of(x.args[0]).dtype) is torch.float32)


def _reduction(function: str, keeps_dtype: bool = False) -> Callable[..., Formula]:
    def rule(node: Node, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None, **extra: Any) -> Formula:
        axes, result = _axes(x, dim), value_of(node).dtype
        operand = "{0}" if keeps_dtype else _summand(x, result, wide(result))
        correction = 1 if extra.get("correction") is None else extra["correction"]
        ddof = f", ddof={literal(correction)}" if function == "var" else ""
        name = "variance" if function == "var" and _is_widened_float32(x) else f"tk.{function}"
        text = f"{name}({operand}, {axes}{ddof}{', keepdims=True' if keepdim else ''})"
        text = _from_zero(text, x, result) if function in ("sum", "mean") else text
        kept = iter(range(_rank(node)))
        mapping = [None if axis in axes else axis if keepdim else next(kept) for axis in range(_rank(x))]
        return Formula(Kind.REDUCTION, cast(text, None, result), [x], [mapping])

    return rule


def _position(function: str) -> Callable[..., Formula]:
    def rule(node: Node, x: Node, dim: int | None = None, keepdim: bool = False) -> Formula:
        axis = None if dim is None else _axes(x, dim)[0]
        return Formula(Kind.REDUCTION, f"tk.{function}({{0}}, {axis}{', keepdims=True' if keepdim else ''})", [x])

    return rule


def _scan(function: str) -> Callable[..., Formula]:
    def rule(node: Node, x: Node, dim: int, dtype: Any = None) -> Formula:
        result = value_of(node).dtype
        is_double = function == "cumsum" and result is torch.float32 and value_of(x).is_cpu  # as in eager
        operand = _summand(x, result, torch.float64 if is_double else wide(result))
        text = f"tk.{function}({operand}, {_axes(x, dim)[0]})"
        text = _from_zero(text, x, result) if function == "cumsum" else text
        return Formula(Kind.REDUCTION, cast(text, None, result), [x])

    return rule


def _times(text: str, scale: Any) -> str:
    return text if scale == 1 else f"{text} * {literal(scale)}"


def _matmul(node: Node, *args: Node, beta: Any = 1, alpha: Any = 1) -> Formula:
    (*addend, a, b), dtype = args, value_of(node).dtype
    if not all(is_tensor(x) and value_of(x).dtype is dtype for x in args) or not dtype.is_floating_point:
        raise Untranslatable("the back end has no formula for this form of the op")
    if 0 in (alpha, beta):
        raise Untranslatable("torch may not read what it scales by 0")
    text = _times("{0} @ {1}", alpha)
    if addend:
        text += " + " + _times(cast("{2}", dtype, wide(dtype)), beta)
    return Formula(Kind.MATMUL, cast(text, wide(dtype), dtype), [a, b, *addend])


def _permute(node: Node, x: Node, dims: Sequence[int] | None = None) -> Formula:
    order = tuple(range(_rank(x)) if dims is None else (axis % _rank(x) for axis in dims))
    text = "{0}" if order == tuple(sorted(order)) else f"tk.transpose({{0}}, {order})"
    return Formula(Kind.VIEW, text, [x], [[order.index(axis) for axis in range(len(order))]])


def _transpose(node: Node, x: Node, first: int = 0, second: int = -1) -> Formula:
    if order := list(range(_rank(x))):
        order[first], order[second] = order[second], order[first]
    return _permute(node, x, order)


def _expand(node: Node, x: Node, size: Any, implicit: bool = False) -> Formula:
    if shape_of(x) == shape_of(node):
        return _permute(node, x)
    return Formula(Kind.BROADCAST, "tk.broadcast_to({0}, {shape})", [x], [_broadcasting(x, node)], names_sizes=True)


def _subscript(x: Node, items: dict[int, str]) -> str:
    return f"{{0}}[{', '.join(items.get(axis, ':') for axis in range(max(items) + 1))}]"


def _slice(node: Node, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Formula:
    if shape_of(x) == shape_of(node):
        return _permute(node, x)
    bounds = ["" if bound is None else _size(bound) for bound in (start, end)]
    if isinstance(end, int) and end >= 1 << 62:
        bounds[1] = ""
    item = ":".join(bounds if step == 1 else [*bounds, _size(step)])
    return Formula(Kind.VIEW, _subscript(x, {_axes(x, dim)[0]: item}), [x], names_sizes=True)


def _select(node: Node, x: Node, dim: int, index: Any) -> Formula:
    length = shape_of(x)[dim]
    if isinstance(index, int):
        position = spell(index + length if index < 0 else formula_of(index))
    else:
        position = f"({_size(index)}) % ({spell(length)})"  # torch guards that it is in range, but not its sign
    return Formula(Kind.VIEW, _subscript(x, {_axes(x, dim)[0]: position}), [x], names_sizes=True)


def _flip(node: Node, x: Node, dims: Sequence[int]) -> Formula:
    return Formula(Kind.POINTWISE, _subscript(x, dict.fromkeys(_axes(x, dims), "::-1")) if dims else "{0}", [x])


def _reshape(node: Node, x: Node, *how: Any) -> Formula:
    return Formula(Kind.RESHAPE, "tk.reshape({0}, {shape})", [x], names_sizes=True)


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

# By op, or by one overload of it. A rule takes the node, and then the op's own arguments.
_RULES: dict[Any, Callable[..., Formula]] = {
    **{getattr(aten, name): _arithmetic(text, is_elementary=True) for name, text in _ELEMENTARY.items()},
    **{getattr(aten, name): _arithmetic(text) for name, text in _ARITHMETIC.items()},
    **{getattr(aten, name): _predicate(f"{{0}} {sign} {{1}}") for name, sign in _COMPARISONS.items()},
    **{getattr(aten, name): _predicate(f"tk.{name}({{0}})") for name in ("isnan", "isinf")},
    **{getattr(aten, f"logical_{name}"): _predicate(text, is_logical=True) for name, text in _LOGIC.items()},
    aten.mul: _arithmetic("{0} * {1}", keeps_scalar=True),
    aten.add: _scaled("{0} + {1}"),
    aten.sub: _scaled("{0} - {1}"),
    **pooling.RULES,
    **dict.fromkeys((aten.div, aten.true_divide), _divide),
    aten.pow.Tensor_Scalar: _power,
    **dict.fromkeys((aten.clamp, aten.clamp_min), _clamp),
    aten.clamp_max: lambda node, x, max: _clamp(node, x, max=max),
    aten.relu: lambda node, x: _clamp(node, x, 0),
    aten.where.self: _where,
    **dict.fromkeys((aten.clone, aten._to_copy, torch.ops.prims.convert_element_type), _convert),
    aten.flip: _flip,
    aten.arange: _arange,
    aten.scalar_tensor: lambda node, number, **options: _fill(node, number),
    aten.full: lambda node, size, number, **options: _fill(node, number),
    aten.zeros: lambda node, size, **options: _fill(node, 0),
    aten.ones: lambda node, size, **options: _fill(node, 1),
    **{getattr(aten, name): _reduction(name) for name in ("sum", "prod", "mean", "logsumexp")},
    aten.var.correction: _reduction("var"),
    **dict.fromkeys((aten.amax, aten.max.default), _reduction("max", keeps_dtype=True)),
    **dict.fromkeys((aten.amin, aten.min.default), _reduction("min", keeps_dtype=True)),
    **dict.fromkeys((aten.any.default, aten.any.dim), _reduction("any", keeps_dtype=True)),
    **dict.fromkeys((aten.all.default, aten.all.dim), _reduction("all", keeps_dtype=True)),
    **{getattr(aten, name): _position(name) for name in ("argmax", "argmin")},
    **{getattr(aten, name): _scan(name) for name in ("cumsum", "cumprod")},
    **dict.fromkeys((aten.mm, aten.bmm, aten.addmm, aten.baddbmm), _matmul),
    **dict.fromkeys((aten.permute, aten.alias, aten.detach), _permute),
    **dict.fromkeys((aten.t, aten.transpose.int), _transpose),
    **dict.fromkeys((aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze), _reshape),
    aten.expand: _expand,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
}
