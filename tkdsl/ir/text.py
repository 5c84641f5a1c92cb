"""The IR as text, for debugging and tests. `tkdsl.ir.parse` reads it back; the form may change in any release."""

from __future__ import annotations

import json
import re
from typing import Any

from tkdsl.ir.core import Block, Function, Op, Type, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.records import fields_of
from tkdsl.ir.sizes import Expr, Symbol, spell


def to_text(function: Function) -> str:
    return _Printer().function(function)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Symbol, str] = {}
        self.counts: dict[str, int] = {}

    def name(self, value: Symbol) -> str:
        if value not in self.names:
            stem = re.sub(r"\W", "_", value.name)
            count = self.counts[stem] = self.counts.get(stem, -1) + 1
            self.names[value] = f"%{stem}.{count}" if count or not stem else f"%{stem}"
        return self.names[value]

    def item(self, item: Any) -> str:
        if isinstance(item, Expr):
            return spell(item, self.name)
        if isinstance(item, tuple):
            return f"[{', '.join(map(self.item, item))}]"
        if isinstance(item, str):
            return json.dumps(item)
        if isinstance(item, DType):
            return item.short
        if (fields := fields_of(item)) is None:
            return repr(item)
        if isinstance(item, Type) and fields[2:] == [None]:
            return item.dtype.short + self.item(item.shape)
        return f"{type(item).__name__}({', '.join(map(self.item, fields))})"

    def typed(self, values: list[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {self.item(value.type)}" for value in values)

    def op(self, op: Op, indent: str) -> str:
        text = indent + (f"{self.typed(op.results)} = " if op.results else "")
        arguments = [*map(self.name, op.operands), *(f"{k}={self.item(v)}" for k, v in op.attributes.items())]
        return text + f"{op.name}({', '.join(arguments)})" + "".join(self.block(r, indent) for r in op.regions)

    def block(self, block: Block, indent: str) -> str:
        heading = f" |{self.typed(block.arguments)}|" if block.arguments else ""
        return f" {{{heading}\n" + "".join(self.op(op, indent + "  ") + "\n" for op in block.ops) + indent + "}"

    def function(self, function: Function) -> str:
        sizes = ", ".join(f"{self.name(size)} in {self.item((size.low, size.high))}" for size in function.sizes)
        heading = f"{function.stage.value} {json.dumps(function.name)}<{sizes}>({self.typed(function.parameters)})"
        return heading + self.block(function.checks, "") + self.block(function.body, "") + "\n"
