"""Writes a segment as the source of a kernel, and of the signature with which the graph calls it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, integer, strong
from tkdsl.torch.backend.emit.merging import merged_shapes
from tkdsl.torch.backend.formulas import Formula, Kind, helper
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.partition.segments import Segment
from tkdsl.torch.backend.sizes import (
    Node,
    is_float,
    is_tensor,
    memory_order,
    shape_of,
    spell,
    spell_all,
    strides_of,
    symbols_in,
    value_of,
)

LONGEST_FIXED = 64  # a shorter axis is specialised on its size, since loop remainders would dominate it
_SYMBOL = re.compile(r"\b[a-z]+\d+\b")


@helper
@builtin
def loaded(x: Any) -> Any:
    """The value that memory has now, whatever is stored there later."""
    return Array(strong(x))


@helper
@builtin
def declare(x: Any, shape: Sequence[Any]) -> None:
    """Tells the compiler an argument's sizes, so that it can follow them through reshapes. None tells nothing."""
    for size, known in zip(x.shape, shape):
        if known is not None:
            current().equate(size, integer(known, "a size"))


def _squeezed(shape: Iterable[Any]) -> list[Any]:
    return [size for size in shape if size != 1]


def _is_short(size: Any) -> bool:
    return not getattr(size, "free_symbols", ()) and bool(size <= LONGEST_FIXED)


def _refitted(name: str, old: Sequence[Any], new: Sequence[Any]) -> str:
    """`name` with axes of size 1 taken out and put in."""
    if list(old) == list(new):
        return name
    if 1 in old:
        name += f"[{', '.join('0' if size == 1 else ':' for size in old)}]"
    if 1 in new:
        name += f"[{', '.join('None' if size == 1 else ':' for size in new)}]"
    return name


def spell_dtype(node: Node) -> str:
    return str(value_of(node).dtype).replace("torch.", "tk.")


def spell_layout(array: Node, shape: Sequence[Any], strides: Sequence[Any]) -> str:
    return f"Layout({spell_dtype(array)}, {spell_all(shape)}, {spell_all(strides)})"


def spell_number(number: Node, name: str) -> str:
    """A float arrives as its hexadecimal text, which as a key tells -0 from 0, and equals itself if it is NaN."""
    return f"float.fromhex({name})" if is_float(number) else name


def spell_signature(parameters: Sequence[str], arguments: Sequence[str], results: Sequence[str]) -> str:
    """See `Signature`."""
    return f"lambda {', '.join(parameters)}: ([{', '.join(arguments)}], [{', '.join(results)}])"


class Sources:
    """Names go by position, even those of sizes, so that the segments of repeated layers read alike.

    The kernel takes `inputs`, and gives `outputs`. The signature takes `symbols`, and then the inputs that are numbers.
    """

    def __init__(self, flow: Dataflow, segment: Segment) -> None:
        members = set(segment)
        self.flow, self.writes = flow, [node for node in segment if node in flow.writes]
        self.written = {flow.formulas[node].operands[0] for node in self.writes}
        self.formulas = formulas = self._with_views(members)
        self.inputs = list(dict.fromkeys(x for item in formulas.values() for x in item.operands if x not in formulas))
        self.outputs = [x for x in segment if not members.issuperset(flow.users[x]) and x not in flow.writes]
        self.arrays = list(filter(is_tensor, self.inputs))
        self.numbers = [node for node in self.inputs if not is_tensor(node)]
        self.shapes = merged_shapes(formulas, [*self.arrays, *self.outputs])
        self.names = {node: f"x{i}" for i, node in enumerate(self.inputs)}
        self.names |= {node: f"t{i}" for i, node in enumerate(formulas)}
        sized = (item for node in formulas for item in (*node.all_input_nodes, node) if item not in self.numbers)
        found = (symbol for node in (*self.arrays, *sized) for symbol in sorted(symbols_in(node), key=str))
        self.symbols = list(dict.fromkeys(found))
        # Elementwise work gains little from knowing long axes, so one kernel serves all of an optimiser's tensors.
        self.declares = any(
            (formula.names_sizes or formula.kind is not Kind.POINTWISE) and not self._only_refits(node)
            for node, formula in formulas.items()
        )
        named = self.symbols if self.declares else []
        lengths = {size for node in self.shapes for size in shape_of(node)}
        self.sizes = [symbol for symbol in named if symbol.is_positive or symbol in lengths]
        self.integers = [symbol for symbol in named if symbol not in self.sizes]  # which may be negative

    def _with_views(self, members: set[Node]) -> dict[Node, Formula]:
        """A view of stored memory arrives as an argument with its own strides, unless it broadcasts or is written."""
        flow = self.flow

        def is_inside(node: Node) -> bool:
            if node in members or node in flow.made_up:
                return True
            if node not in flow.views or node not in flow.formulas:
                return False
            viewed = flow.views[node]
            return flow.formulas[node].kind is Kind.BROADCAST or viewed in self.written or is_inside(viewed)

        nodes = reachable(members, lambda node: filter(is_inside, flow.formulas[node].operands))
        return {node: flow.formulas[node] for node in sorted(nodes, key=flow.position.__getitem__)}

    def _only_refits(self, node: Node) -> bool:
        formula, shapes = self.formulas[node], self.shapes
        return formula.kind is Kind.RESHAPE and _squeezed(shapes[node]) == _squeezed(shapes[formula.operands[0]])

    def _renamed(self, text: str) -> str:
        names = {str(symbol): f"n{i}" for i, symbol in enumerate(self.symbols)}
        return _SYMBOL.sub(lambda word: names.get(word[0], word[0]), text) if names else text

    def kernel(self) -> str:
        """Symbolic sizes arrive as the shape of a first array, whose elements are never read."""
        lines, parameters = [], [*(self.names[node] for node in self.inputs), *map(spell, self.integers)]
        if self.sizes:
            parameters.insert(0, "sizes")
            lines.append(f"{spell_all(self.sizes)} = sizes.shape")
        for node in self.arrays:
            name, shape = self.names[node], self.shapes[node]
            told = [size if self.declares or _is_short(size) else None for size in self._passed(node, shape)]
            if any(size is not None for size in told):
                lines.append(f"declare({name}, {spell_all(told)})")
            if node in self.written:
                lines.append(f"{name}_memory, {name} = {name}, loaded({name})")
            elif 1 in shape:
                lines.append(f"{name} = {_refitted(name, _squeezed(shape), shape)}")
        lines += [self._statement(node) for node in self.formulas if node not in self.writes]
        lines += map(self._statement, self.writes)
        if self.outputs:
            lines.append(f"return {', '.join(map(self._result, self.outputs))},")
        return self._renamed(f"def segment({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines))

    def _statement(self, node: Node) -> str:
        formula, shape = self.formulas[node], spell_all(self.shapes.get(node, ()))
        operands = [self.names[operand] for operand in formula.operands]
        if formula.in_place and node in self.writes:
            return formula.in_place.format(f"{operands[0]}_memory", *operands[1:], shape=shape)
        if self._only_refits(node):
            return f"{self.names[node]} = {_refitted(operands[0], self.shapes[formula.operands[0]], self.shapes[node])}"
        text = formula.text.format(*operands, shape=shape)
        return text if formula.kind is Kind.CHECK else f"{self.names[node]} = {text}"

    def _order(self, node: Node) -> list[int]:
        """A kernel's results are contiguous, so it gives the axes in the order that torch expects them in memory."""
        return [axis for axis in memory_order(node) if self.shapes[node][axis] != 1]

    def _result(self, node: Node) -> str:
        shape, axes = self.shapes[node], self._order(node)
        order = tuple(map(sorted(axes).index, axes))
        text = _refitted(self.names[node], shape, _squeezed(shape))
        return text if order == tuple(sorted(order)) else f"tk.transpose({text}, {order})"

    def signature(self) -> str:
        arguments = [*map(self._argument, self.inputs), *map(spell, self.integers)]
        if self.sizes:
            arguments.insert(0, f"Layout(tk.uint8, {spell_all(self.sizes)}, {(0,) * len(self.sizes)})")
        shapes = (spell_all(self.shapes[node][axis] for axis in self._order(node)) for node in self.outputs)
        results = [f"({shape}, {spell_dtype(node)})" for shape, node in zip(shapes, self.outputs)]
        parameters = [*map(spell, self.symbols), *(self.names[node] for node in self.numbers)]
        return self._renamed(spell_signature(parameters, arguments, results))

    def _argument(self, node: Node) -> str:
        if not is_tensor(node):
            return spell_number(node, self.names[node])
        return spell_layout(node, self._passed(node, self.shapes[node]), self._passed(node, strides_of(node)))

    def _passed(self, array: Node, items: Sequence[Any]) -> list[Any]:
        """The items of the axes that an argument has: all but those of size 1, which could not be put back to store."""
        return [item for item, size in zip(items, self.shapes[array]) if size != 1 or array in self.written]
