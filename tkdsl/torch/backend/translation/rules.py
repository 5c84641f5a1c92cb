"""The table of rules, and how one is applied. A rule takes a node and then the op's arguments, and gives a formula."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tkdsl.ir.dtypes import find_dtype
from tkdsl.torch.backend.eager import eager_results
from tkdsl.torch.backend.formulas import EAGER_REFUSES, NO_FORM, F, Formula, Untranslatable
from tkdsl.torch.backend.sizes import Node, hint_of, value_of
from tkdsl.torch.shapes import SYMBOLIC

aten = torch.ops.aten
DEPENDS_ON_DATA = "the language cannot say a size that depends on data"
_ON_UNKNOWN_SIZES = (aten._assert_scalar.default, aten.sym_size.int, aten.sym_constrain_range_for_size.default)


class Rule(NamedTuple):
    translate: Callable[..., Formula]
    asks_eager: bool  # whether eager is first tried on zeros, to learn if it accepts the arguments
    unread: Collection[str]  # the parameters whose tensors do not matter


_RULES: dict[Any, Rule] = {}
PREPARATIONS: list[Callable[[Any], None]] = []


def register(
    rules: Mapping[Any, Callable[..., Formula]], asks_eager: bool = True, unread: Collection[str] = ()
) -> None:
    """By op, or by one overload of it."""
    _RULES.update({op: Rule(translate, asks_eager, unread) for op, translate in rules.items()})


def rule(*ops: Any, asks_eager: bool = True, unread: Collection[str] = ()) -> Callable[[F], F]:
    def decorate(translate: F) -> F:
        register(dict.fromkeys(ops, translate), asks_eager, unread)
        return translate

    return decorate


def rule_for(op: Any) -> Rule | None:
    return _RULES.get(op) or _RULES.get(getattr(op, "overloadpacket", None))


def preparation(edit: F) -> F:
    """Registers a function that edits each graph before it is translated."""
    PREPARATIONS.append(edit)
    return edit


def is_supported(tensor: Any) -> bool:
    return _objection_to(tensor) is None


def _objection_to(tensor: Any) -> str | None:
    dtype = find_dtype(str(tensor.dtype).removeprefix("torch."))
    if not dtype:
        return f"the language has no {tensor.dtype}"
    if dtype.is_float8 or tensor.is_complex():
        return f"the back end has no formulas for {tensor.dtype}"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return "a tensor is not a plain strided one"
    if tensor.device.type != "cpu" and (tensor.device.type != "cuda" or torch.version.hip):
        return "a tensor is on a device that the compiler does not target"
    if None in (sizes := list(map(hint_of, tensor.shape))):
        return DEPENDS_ON_DATA
    return None if all(sizes) else "a tensor is empty"


def translate(node: Node, symbols: Collection[Any] | None) -> Formula:
    """The formula may name `symbols`, or any if that is None."""
    if (rule := rule_for(node.target)) is None:
        raise Untranslatable(_why_no_rule(node))
    try:
        given = inspect.signature(rule.translate).bind(node, *node.args, **node.kwargs).arguments
    except TypeError:
        raise Untranslatable(NO_FORM) from None
    read = tree_leaves([item for name, item in list(given.items())[1:] if name not in rule.unread])
    has_several = isinstance(value_of(node), tuple | list)
    values = tree_leaves([value_of(item) for item in (*(node.users if has_several else [node]), *read)])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if objection := next(filter(None, map(_objection_to, tensors)), None):
        raise Untranslatable(objection)
    if len({tensor.device for tensor in tensors}) != 1:
        raise Untranslatable("its tensors are on different devices" if tensors else NO_FORM)
    formula = rule.translate(node, *node.args, **node.kwargs)
    numbers = [value_of(item) for item in read if isinstance(item, torch.fx.Node) and item not in formula.operands]
    numbers += [size for tensor in tensors for size in (*tensor.shape, *tensor.stride())]
    named = {symbol for n in numbers if type(n) in SYMBOLIC for symbol in n.node.expr.free_symbols}
    if symbols is not None and not all(symbol in symbols for symbol in named):
        raise Untranslatable("a size does not follow from the graph's inputs")
    if rule.asks_eager and not formula.is_view:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        if eager_results(node.target, args, kwargs) is None:
            raise Untranslatable(EAGER_REFUSES)
    return formula


def _why_no_rule(node: Node) -> str:
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return "random numbers are torch's own"
    if torch.Tag.dynamic_output_shape in tags or node.target in _ON_UNKNOWN_SIZES:
        return DEPENDS_ON_DATA
    if torch.Tag.data_dependent_output in tags:
        return "it gives Python a number that depends on data"
    tensors = [
        x for x in tree_leaves(list(map(value_of, (node, *node.all_input_nodes)))) if isinstance(x, torch.Tensor)
    ]
    return next(filter(None, map(_objection_to, tensors)), "the back end has no formula for this op")
