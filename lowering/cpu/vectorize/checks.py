"""Makes run-time checks on tiles cheap, by fusing each into its gather or scatter or turning it into a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tkdsl.ir.builder import constant_of, size_of
from tkdsl.ir.core import Block, Function, Op, Value
from tkdsl.ir.dtypes import Kind, int32, int64, uint64
from tkdsl.ir.ops.checks import checks_in
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.records import record
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.cpu.queries import accessed_tile, new_cast
from tkdsl.lowering.passes.dce import remove_dead_code


@record
@dataclass(frozen=True)
class IndexCheck:
    """The bounds check of the indices along one axis. With `from_the_end`, negative indices are still to be wrapped."""

    axis: int
    from_the_end: bool
    message: str


def absorb_index_checks(grid: Op) -> None:
    """Fuses bounds checks into their access, which tests its lanes anyway, so only a failing vector pays for them.

    The access gains the attributes `checks` and `extent`. The extent keeps the tile's padding from failing a check.
    """
    for block in list(grid.body.blocks()):
        for check in [op for op in block.ops if op.name == "expect" and op.operands[0].rank]:
            accesses = [op for op in block.ops if op.name in ("gather", "scatter") and op.location == check.location]
            # Fusion may have given a gather its reader's location.
            accesses += [op for op in block.ops if op.name == "gather" and "checks" not in op.attributes]
            if any(_absorb(check, access, block) for access in accesses):
                block.ops.remove(check)
    if any("checks" in op.attributes for op in grid.walk()):
        remove_dead_code(grid.body)


def _absorb(check: Op, access: Op, block: Block) -> bool:
    comparison = check.operands[0].made_by("lt")
    unsigned = comparison.operands[0].made_by("cast") if comparison else None
    if not (unsigned and len(check.operands) == 3) or unsigned.result.dtype.signed:
        return False
    tested, written, length = _as_index(unsigned.operands[0]), _as_index(check.operands[1]), check.operands[2]
    for axis, (index, size) in enumerate(zip(indices_of(access), access.operands[0].shape)):
        wraps = _is_wrapped(tested, written, size)
        if _as_index(index) is tested and size_of(length) == size and (wraps or tested is written):
            if written.dtype is not int64:
                block.ops.insert(block.ops.index(access), widening := new_cast(written, int64))
                written = widening.result
            access.operands[len(access.operands) - access.operands[0].rank + axis] = written
            checks = (*access.attributes.get("checks", ()), IndexCheck(axis, wraps, check["message"]))
            access.attributes.update(checks=checks, extent=accessed_tile(access).shape)
            access.location = check.location
            return True
    return False


def _as_index(value: Value) -> Value:
    """Accesses read the 64 bits of an index alike, whether it is signed or not."""
    while (op := value.made_by("cast")) and {value.dtype, op.operands[0].dtype} <= {int64, uint64}:
        value = op.operands[0]
    return _unwidened(value)


def _unwidened(value: Value) -> Value:
    """The integers that `value` is an exact conversion of, or itself."""
    while (op := value.made_by("cast")) and op.operands[0].dtype.kind is Kind.INTEGER:
        if not (value.dtype.signed and op.operands[0].dtype.itemsize < value.dtype.itemsize):
            break
        value = op.operands[0]
    return value


def _is_wrapped(index: Value, written: Value, length: Size) -> bool:
    """Whether `index` is `where(written < 0, written + length, written)`."""
    choice = index.made_by("where")
    negative, moved = (choice.operands[0].made_by("lt"), choice.operands[1].made_by("add")) if choice else (None, None)
    if not (choice and negative and moved):
        return False
    added = cast.operands[0] if (cast := moved.operands[1].made_by("cast")) else moved.operands[1]
    sources = map(_unwidened, (negative.operands[0], moved.operands[0], choice.operands[2]))
    return all(x is written for x in sources) and constant_of(negative.operands[1]) == 0 and size_of(added) == length


def reduce_checks(function: Function) -> Function:
    """Turns each remaining check of a tile into a reduction, which fuses with the tile's loops, and a scalar check."""
    return _Reducer().run(function) if any(op.operands[0].rank for op in checks_in(function.body)) else function


class _Reducer(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "expect" or not op.operands[0].rank:
            return self.copy(op)
        holds, *shown = (self[value] for value in op.operands)
        worst = {value: self._greatest_failing(holds, value) for value in shown if value.rank}
        if worst:
            first = next(iter(worst.values()))
            passed = self.elementwise("eq", first, self.const(first.dtype.limits[0], first.dtype))
        else:
            flags = self.reduce("min", self.cast(holds, int32), range(holds.rank))
            passed = self.elementwise("ne", flags, self.const(0, int32))
        return self.copy(op, [passed, *(self.cast(worst.get(value, value), int64) for value in shown)])

    def _greatest_failing(self, holds: Value, value: Value) -> Value:
        """The greatest failing value. The least integer means no failure, so that value itself is reported plus one."""
        narrow = _unwidened(value)
        value = self.cast(narrow, int32) if narrow.dtype is int32 or narrow.dtype.itemsize < 4 else value
        none, lowest = (self.const(value.dtype.limits[0] + offset, value.dtype) for offset in (0, 1))
        failing = self.elementwise("where", holds, none, self.elementwise("maximum", value, lowest))
        return self.reduce("max", failing, range(holds.rank))
