"""Reads packed fields one by one, where they are no window that a `load` could unpack."""

from __future__ import annotations

from tkdsl.ir.dtypes import int32
from tkdsl.lowering.fusion.nodes import Access, Node


def from_bytes(read: Node) -> Node:
    """The same element, from the one or two bytes that hold it."""
    graph, (source, (*row, field), _, bits) = read.graph, read.detail
    first = field * bits // 8

    def byte(offset: int) -> Node:
        return graph.access("read", Access(source, (*row, first + offset), padded=True)).cast(int32)

    word = byte(0) if 8 % bits == 0 else byte(0).apply("or", byte(1).apply("shl", 8))
    value = word.apply("shr", graph.index(field * bits - first * 8).cast(int32)).apply("and", (1 << bits) - 1)
    sign = 1 << bits - 1
    return (value.apply("xor", sign) - sign if read.dtype.signed else value).cast(read.dtype)
