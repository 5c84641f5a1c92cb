"""The shapes in a graph, read without making torch guard them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from tkdsl.torch.shapes import SYMBOLIC

Node = Any  # of torch.fx


def value_of(item: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for. Anything else stands for itself."""
    return item.meta.get("val") if isinstance(item, torch.fx.Node) else item


def is_tensor(item: Any) -> bool:
    return isinstance(value_of(item), torch.Tensor)


def is_float(item: Any) -> bool:
    return isinstance(value_of(item), torch.SymFloat | float)


def formula_of(size: Any) -> Any:
    size = value_of(size)
    return size.node.expr if type(size) in SYMBOLIC else sympy.Integer(size)


def hint_of(size: Any) -> Any:
    """The value in the call that was traced. Only a matter of speed may depend on it."""
    size = value_of(size)
    return size.node.hint if type(size) in SYMBOLIC else size


def shape_of(node: Node) -> list[Any]:
    return list(map(formula_of, value_of(node).shape))


def strides_of(node: Node) -> list[Any]:
    return list(map(formula_of, value_of(node).stride()))


def offset_of(node: Node) -> Any:
    return formula_of(value_of(node).storage_offset())


def is_dense(node: Node) -> bool:
    """Whether its elements fill its storage from the start, in some order of the axes."""
    tensor, expected = value_of(node), 1
    for axis in reversed(memory_order(node)):
        if (size := hint_of(tensor.shape[axis])) != 1 and hint_of(tensor.stride(axis)) != expected:
            return False
        expected *= size
    return bool(hint_of(tensor.storage_offset()) == 0)


def memory_order(tensor: Any) -> list[int]:
    """Its axes, outermost first."""
    strides = list(map(hint_of, value_of(tensor).stride()))
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def elements(node: Node) -> int:
    return math.prod(map(hint_of, value_of(node).shape))


def nbytes(node: Node) -> int:
    """Of all its results. A size that depends on data counts as 1."""
    values = value if isinstance(value := value_of(node), tuple | list) else [value]
    tensors = (x for x in values if isinstance(x, torch.Tensor) and not x.is_nested)
    return sum(math.prod(hint_of(size) or 1 for size in x.shape) * x.itemsize for x in tensors)


@functools.lru_cache(maxsize=4096, typed=True)
def spell(formula: Any) -> str:
    return str(PythonPrinter().doprint(formula))


def spell_all(formulas: Iterable[Any]) -> str:
    parts = list(map(spell, formulas))
    return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"


def evaluate(formula: str, symbols: tuple[str, ...], *values: int) -> Any:
    return _as_function(formula, symbols)(*values)


@functools.cache
def _as_function(formula: str, symbols: tuple[str, ...]) -> Any:
    return eval(f"lambda {', '.join(symbols)}: {formula}", {"math": math})


def symbols_in(node: Node) -> set[Any]:
    value = value_of(node)
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return {symbol for n in numbers if type(n) in SYMBOLIC for symbol in n.node.expr.free_symbols}


def name_symbols(graph: Any) -> dict[Any, Node]:
    """A node for each symbol that the graph's inputs give. Sizes are then worked out from those, not from tensors."""
    inputs = graph.find_nodes(op="placeholder")
    named = {formula_of(node): node for node in inputs if isinstance(value_of(node), torch.SymInt)}
    measuring = [node for node in graph.nodes if isinstance(value_of(node), torch.SymInt) and node not in inputs]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in (node for node in inputs if is_tensor(node) and not value_of(node).is_nested):
            for axis, size in enumerate(value_of(node).shape):
                if formula_of(size).is_Symbol and formula_of(size) not in named:
                    named[formula_of(size)] = _new_size(graph, torch.ops.aten.sym_size.int, (node, axis), size)
        named = {formula: node for formula, node in named.items() if formula.is_Symbol}
        for node in measuring:
            if any(map(is_tensor, node.all_input_nodes)) and symbols_in(node) <= named.keys():
                symbols = sorted(symbols_in(node), key=str)
                args = spell(formula_of(node)), tuple(map(spell, symbols)), *map(named.get, symbols)
                node.replace_all_uses_with(_new_size(graph, evaluate, args, value_of(node)))
                graph.erase_node(node)
    return named


def _new_size(graph: Any, function: Any, args: tuple[Any, ...], value: Any) -> Node:
    node = graph.call_function(function, args, name="size")
    node.meta["val"] = value
    return node
