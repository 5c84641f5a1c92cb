"""The stored format of a parsed kernel, as exported programs hold it. Every later release has to read it.

It is JSON, and uses only the names in the tables below, whose meanings are fixed. When the IR changes, this module
translates. To add a name is a compatible change, since an older reader refuses it. Any other change raises `VERSION`,
and keeps a reader for the older ones. `tests/export/` has programs as version 1 wrote them.

Values are numbered as they are defined: the sizes, the parameters, and then each op's block arguments and results.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tkdsl.errors import ArgumentError, CompileError, InternalError, Location
from tkdsl.ir import sizes
from tkdsl.ir.assumptions import Guard
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import INDEX, Block, Function, Memory, Op, Range, Tensor, Type, Value
from tkdsl.ir.dtypes import DType, find_dtype
from tkdsl.ir.ops.convolution import Sliding
from tkdsl.ir.ops.scans import Combiner, Step
from tkdsl.ir.verify import verify

FORMAT, VERSION = "tkdsl program", 1
OPS = frozenset(
    """
    add sub mul fma div floordiv mod pow atan2 hypot copysign maximum minimum neg abs and or xor not shl shr floor
    ceil round rsqrt erf exp exp2 expm1 log log2 log10 log1p sqrt sin cos tanh eq ne lt le cast bitcast where real imag
    complex stop_gradient with_gradient const index iota arrange reshape slice take concatenate reduce scan topk dot
    conv alloc load store gather scatter grid for if yield return print expect assert
    """.split()  # noqa: SIM905
)
ATTRIBUTES = frozenset(
    """
    value size start axes axis kind k largest precision gives sliding groups origin extent zeroed padded bits
    packed_axis limits combine fill ranges guarded single parts message summary hint error tie once speculated ordered
    settled finds filled is_tape typical_length sparse
    """.split()  # noqa: SIM905
)
_RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "range": (Range, ("start", "stop", "step", "tiled", "multiple_of")),
    "combiner": (Combiner, ("steps", "results")),
    "step": (Step, ("name", "dtype", "operands", "value", "tie")),
    "sliding": (Sliding, ("taps", "stride", "dilation", "padding")),
}
_LOCATION = "file", "line", "column", "end_column", "text", "function", "internal"
_OPERATORS: dict[str, Any] = {"min": sizes.minimum, "div": sizes.floor_divide, "mul": operator.mul}
_NOT_STORED = ("batched",)  # attributes that only the caller of a pass reads
_UPGRADE = "upgrade tkdsl, or export the program again with this release"


@dataclass
class Stored:
    """A function, for the calls that keep its `guards`. `lengths` has a symbol for every axis of every array."""

    function: Function
    lengths: Sequence[Value]
    guards: Sequence[Guard]
    backward: str | None = None  # identifies a rule that a user supplied, which is Python and so is not stored


def dumps(stored: Stored) -> str:
    return json.dumps(_Writer().document(stored), separators=(",", ":"))


def loads(text: str) -> Stored:
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise ValueError("it is no tkdsl program")
        if document["version"] > VERSION:
            message = f"this kernel is stored in version {document['version']} of the format, and tkdsl reads {VERSION}"
            raise ArgumentError(message, hint=_UPGRADE)
        stored = _Reader().document(document)
        verify(stored.function)
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, RecursionError, InternalError) as fault:
        raise ArgumentError(f"this stored kernel is damaged ({fault!r})", hint="export the program again") from None
    return stored


class _Writer:
    def __init__(self) -> None:
        self.numbers: dict[sizes.Symbol, int] = {}
        self.locations: dict[Location, dict[str, Any]] = {}

    def document(self, stored: Stored) -> dict[str, Any]:
        function = stored.function
        return {
            "format": FORMAT,
            "version": VERSION,
            "name": function.name,
            "location": self.location(function.location),
            "lengths": [{"name": size.name, "most": size.high} for size in self.numbered(stored.lengths)],
            "parameters": self.defined(function.parameters),
            "guards": [[self.item(left), relation, self.item(right)] for left, relation, right in stored.guards],
            "checks": list(map(self.op, function.checks.ops)),
            "body": list(map(self.op, function.body.ops)),
            "backward": stored.backward,
            "locations": list(self.locations.values()),
        }

    def numbered(self, values: Sequence[Value]) -> Sequence[Value]:
        self.numbers |= {value: number for number, value in enumerate(values, len(self.numbers))}
        return values

    def defined(self, values: Sequence[Value]) -> list[Any]:
        return [
            [x.name, "memory" if isinstance(x.type, Memory) else "value", x.dtype.name, self.item(x.shape)]
            for x in self.numbered(values)
        ]

    def location(self, location: Location | None) -> int | None:
        if location and location not in self.locations:
            fields = {name: getattr(location, name) for name in _LOCATION} | {"caller": self.location(location.caller)}
            self.locations[location] = fields | {"number": len(self.locations)}
        return self.locations[location]["number"] if location else None

    def op(self, op: Op) -> dict[str, Any]:
        attributes = {name: item for name, item in op.attributes.items() if name not in _NOT_STORED}
        if op.name not in OPS or not ATTRIBUTES.issuperset(attributes):
            message = f"this release cannot store `{op.name}` with the attributes {', '.join(attributes)}"
            raise CompileError(message, op.location, "this is a fault in tkdsl, not in your kernel; please report it")
        fields = {
            "op": op.name,
            "operands": [self.numbers[value] for value in op.operands],
            "attributes": {name: self.item(item) for name, item in attributes.items()},
            "regions": [{"arguments": self.defined(x.arguments), "ops": list(map(self.op, x.ops))} for x in op.regions],
            "results": self.defined(op.results),
        }
        return {name: field for name, field in fields.items() if field} | {"location": self.location(op.location)}

    def item(self, item: Any) -> Any:
        match item:
            case np.generic():
                return self.item(item.item())
            case None | int() | str():
                return item
            case float() | complex():  # JSON has no infinity.
                return {type(item).__name__: repr(item)}
            case tuple():
                return list(map(self.item, item))
            case DType():
                return {"dtype": item.name}
            case sizes.Expr():
                return {"sum": [item.constant, *([factor, self.atom(atom)] for atom, factor in item.terms)]}
        ((tag, names),) = ((tag, names) for tag, (kind, names) in _RECORDS.items() if kind is type(item))
        return {tag: {name: self.item(getattr(item, name)) for name in names}}

    def atom(self, atom: sizes.Atom) -> Any:
        return self.numbers[atom] if isinstance(atom, sizes.Symbol) else {atom.operator: self.item(atom.arguments)}


class _Reader:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.locations: dict[int | None, Location | None] = {None: None}

    def document(self, document: dict[str, Any]) -> Stored:
        for fields in document["locations"]:
            own = {name: fields[name] for name in _LOCATION}
            self.locations[fields["number"]] = Location(**own, caller=self.locations[fields["caller"]])
        for fields in document["lengths"]:
            self.values.append(length := Value(INDEX, fields["name"]))
            length.low, length.high = 0, fields["most"]
        lengths, parameters = list(self.values), self.defined(document["parameters"])
        guards = [Guard(self.item(left), relation, self.item(right)) for left, relation, right in document["guards"]]
        shapes = [size for parameter in parameters for size in parameter.shape]
        guards += [Guard(length.size, "==", size) for length, size in zip(lengths, shapes, strict=True)]
        checks, body = (Block(ops=list(map(self.op, document[part]))) for part in ("checks", "body"))
        function = Function(document["name"], parameters, [x for x in lengths if x.size in shapes], checks, body)
        function.location = self.locations[document["location"]]
        return Stored(function, lengths, guards, document["backward"])

    def defined(self, entries: Sequence[Any]) -> list[Value]:
        """An array's shape may name a later parameter."""
        self.values += (values := [Value(INDEX, name) for name, *_ in entries])
        for value, (_, kind, dtype, shape) in zip(values, entries):
            kinds: dict[str, type[Type]] = {"memory": Memory, "value": Tensor}
            value.type = kinds[kind](self.item({"dtype": dtype}), self.item(shape))
        return values

    def op(self, fields: dict[str, Any]) -> Op:
        name, stored = fields["op"], fields.get("attributes", {})
        for unknown in sorted({name} - OPS | stored.keys() - ATTRIBUTES):
            raise ArgumentError(f"this stored kernel uses `{unknown}`, which is from a later release", hint=_UPGRADE)
        operands = [self.values[number] for number in fields.get("operands", ())]
        attributes = {name: self.item(item) for name, item in stored.items()}
        regions = [self.region(region, attributes.get("ranges", ())) for region in fields.get("regions", ())]
        results = self.defined(fields.get("results", ()))
        return Op(name, operands, attributes, results, regions, self.locations[fields["location"]])

    def region(self, fields: dict[str, Any], ranges: Sequence[Range]) -> Block:
        block = loop_body([new_axis(span) for span in ranges])
        for value, (name, *_) in zip(block.arguments, fields["arguments"]):
            value.name = name
        self.values += block.arguments
        block.arguments += self.defined(fields["arguments"][len(block.arguments) :])
        block.ops = list(map(self.op, fields["ops"]))
        return block

    def item(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return tuple(map(self.item, item)) if isinstance(item, list) else item
        ((tag, content),) = item.items()
        match tag:
            case "float" | "complex":
                return float(content) if tag == "float" else complex(content)
            case "dtype":
                if not (dtype := find_dtype(str(content))):
                    raise ArgumentError(f"this stored kernel uses the unknown dtype {content}", hint=_UPGRADE)
                return dtype
            case "sum":
                return sum((self.atom(atom) * factor for factor, atom in content[1:]), content[0])
        kind, names = _RECORDS[tag]
        return kind(**{name: self.item(content[name]) for name in names})

    def atom(self, atom: Any) -> Any:
        if isinstance(atom, int):
            return self.values[atom].size
        ((name, arguments),) = atom.items()
        return _OPERATORS[name](*self.item(arguments))
