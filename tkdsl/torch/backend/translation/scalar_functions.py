"""Turns a graph that was traced on scalars, such as a score function, into a helper that takes whole arrays for them.

Nothing needs batching, since elementwise formulas and indexing broadcast.
"""

from __future__ import annotations

import hashlib
import linecache
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import tkdsl as tk
from tkdsl.language.library.support import is_surely_at_most
from tkdsl.torch.backend.formulas import HELPERS, NO_FORM, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import (
    Node,
    is_tensor,
    shape_of,
    spell_all,
    symbols_in,
    value_of,
)
from tkdsl.torch.backend.translation.casts import cast, literal
from tkdsl.torch.backend.translation.editing import constant_of
from tkdsl.torch.backend.translation.operands import rank_of, tuple_text
from tkdsl.torch.backend.translation.rules import aten, translate

_INDEXING = (aten.index.Tensor, aten._unsafe_index.Tensor)
_OPERATORS = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
}
_SCATTER = "flex_lib.zeros_and_scatter.default"


@helper
def sum_at(shape: Any, index: Any, values: Any) -> Any:
    """The gradient of indexing an array of this shape. Only along the axes where the indices vary are there atomics."""
    varying = tk.broadcast_shapes((1,) * values.ndim, *[item.shape for item in index])
    values = values.sum(tuple([axis for axis, n in enumerate(varying) if is_surely_at_most(n, 1)]), keepdims=True)
    out = tk.zeros(shape, values.dtype)
    tk.atomic_add(out[tuple([tk.broadcast_to(item, values.shape) for item in index])], values)
    return out


def define_helper(module: Any, scalars: Sequence[Any], captured: Sequence[Any]) -> str:
    """Gives its name. The arguments are fake, and the scalars may have other dtypes than those that were traced."""
    body = _Writer(module, scalars, captured).source()
    name = f"traced_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    if name not in HELPERS:
        source, file = f"def {name}{body}", f"<tkdsl {name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        names = {"tk": tk, "math": math, "inf": math.inf, "nan": math.nan} | HELPERS
        exec(compile(source, file, "exec"), names)
        helper(names[name])
    return name


class _Writer:
    def __init__(self, module: Any, scalars: Sequence[Any], captured: Sequence[Any]) -> None:
        self.module, self.graph, self.mode = module, torch.fx.Graph(), scalars[0].fake_mode
        self.results = self.graph.graph_copy(module.graph, {})
        self.names = {node: f"t{i}" for i, node in enumerate(self.graph.nodes)}
        self.parameters = list(self.graph.find_nodes(op="placeholder"))
        for node, value in zip(self.parameters, (*scalars, *captured), strict=True):
            node.meta["val"] = value
        self.varying = set(self.parameters[: len(scalars)])  # those that stand for whole arrays
        self.partly_indexed: dict[Node, list[Node]] = {}  # as `table[h]` is in `table[h][i]`

    def source(self) -> str:
        """From the list of parameters on."""
        lines = []
        for node in (node for node in self.graph.nodes if node.op != "placeholder"):
            if text := self._constant(node) if node.op == "get_attr" else self._expression(node):
                lines.append(f"{self.names[node]} = {text}")
        results = [self.names.get(item, "None") for item in tree_leaves(self.results)]
        lines.append(f"return {', '.join(results)}")
        return f"({', '.join(map(self.names.__getitem__, self.parameters))}):\n" + "".join(f"    {x}\n" for x in lines)

    def _constant(self, node: Node) -> str:
        tensor = getattr(self.module, node.target)
        if not isinstance(tensor, torch.Tensor) or tensor.dim():
            raise Untranslatable(NO_FORM)
        with self.mode:
            node.meta["val"] = value_of(self.parameters[0]).new_empty((), dtype=tensor.dtype)
        return cast(literal(constant_of(self.module, node), tensor.dtype), None, tensor.dtype)

    def _expression(self, node: Node) -> str | None:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        if node.target is aten._local_scalar_dense.default:  # A captured float that changes arrives as a tensor.
            if node.args[0] in self.varying or not args[0].is_floating_point():
                raise Untranslatable(NO_FORM)
            node.meta["val"] = 1.0
            return self.names[node.args[0]]
        with self.mode:
            node.meta["val"] = node.target(*args, **kwargs)
        if str(node.target) == _SCATTER:
            return self._scatter(*node.args)
        if not is_tensor(node):
            return self._number(node)
        if not self.varying.isdisjoint(node.all_input_nodes):
            self.varying.add(node)
            if node.target in _INDEXING:
                return self._lookup(node, *node.args)
        formula = translate(node, None)
        is_elementwise = not any(map(rank_of, formula.operands)) and not rank_of(node)
        if (node in self.varying and not is_elementwise) or (formula.names_sizes and symbols_in(node)):
            raise Untranslatable(f"a score or mask function has an op that is not elementwise: {node.target}")
        operands = [self.names[operand] for operand in formula.operands]
        if node in self.varying and formula.kind is not Kind.POINTWISE:  # a view or a reduction of a scalar
            if not formula.is_view or node.target is aten.view.dtype:
                raise Untranslatable(NO_FORM)
            return operands[0]
        return formula.text.format(*operands, shape=spell_all(shape_of(node)))

    def _spelt(self, item: Any) -> str:
        return self.names[item] if isinstance(item, torch.fx.Node) else repr(item)

    def _number(self, node: Node) -> str:
        if node.target is aten.sym_size.int and node.args[0] not in self.varying:
            return f"{self.names[node.args[0]]}.shape[{node.args[1]}]"
        if (sign := _OPERATORS.get(node.target)) is None:
            raise Untranslatable(NO_FORM)
        return f" {sign} ".join(map(self._spelt, node.args))

    def _lookup(self, node: Node, table: Node, indices: Sequence[Node | None]) -> str | None:
        if any(item is None or rank_of(item) or value_of(item).dtype in (torch.bool, torch.uint8) for item in indices):
            raise Untranslatable(NO_FORM)
        table, *earlier = self.partly_indexed.get(table, [table])
        if rank_of(node):
            self.partly_indexed[node] = [table, *earlier, *indices]
            return None
        return f"{self.names[table]}[{', '.join(self.names[item] for item in (*earlier, *indices))}]"

    def _scatter(self, shape: Sequence[Any], indices: Sequence[Node], values: Node) -> str:
        if rank_of(values) or len(indices) != len(shape):
            raise Untranslatable(NO_FORM)
        sizes, index = (tuple_text(map(self._spelt, items)) for items in (shape, indices))
        return f"sum_at({sizes}, {index}, {self.names[values]})"
