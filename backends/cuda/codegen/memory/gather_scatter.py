"""Prints the ops that address elements one by one: gathers, scatters, and reads out of a tile in shared memory."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number, coordinate, spread, times, total
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.codegen.memory import look_back
from tkdsl.backends.cuda.codegen.memory.loads_stores import (
    add_statement,
    load_statement,
    shared_address,
    store_statement,
)
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, elementwise, grouped, literal
from tkdsl.ir.core import Memory, Op, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.layouts import Layout, places
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.ops.gather_scatter import SWAPS, indices_of, updates_of
from tkdsl.ir.ops.scheduled import OTHER_LANE, OTHER_WARP, OWN_THREAD, layout_of
from tkdsl.ir.sizes import Size, at_most, divisor
from tkdsl.lowering.gpu.memory.accesses import has_vector_atomics
from tkdsl.lowering.gpu.peepholes.combined_scales import distinct_registers


def _vector(op: Op, tile: Value) -> int:
    return 1 if op["along"] is None else math.gcd(op["vector"], layout_of(tile).run(op["along"]))


def _indices(out: Emitter, op: Op, i: Number) -> list[str]:
    names = [out.names.fresh(f"index{axis}") for axis in range(len(indices_of(op)))]
    for name, index in zip(names, indices_of(op)):
        out.line(f"const int64 {name} = {out.element(index, i)};")
    return names


def _element(out: Emitter, op: Op, i: Number, vector: int) -> tuple[str, list[str], str | None]:
    """An address, its bounds conditions, and the number of valid elements if the vector may be partly outside."""
    memory, indices = op.operands[0], _indices(out, op, i)
    assert isinstance(memory.type, Memory)
    inner = memory.type.contiguous
    steps = (index if axis == inner else f"{index} * {out.stride(memory, axis)}" for axis, index in enumerate(indices))
    tests = [f"within({index}, {out.size(size)})" for index, size in zip(indices, memory.shape)]
    inside = None
    if inner is not None and divisor(memory.shape[inner]) % vector:
        inside = f"clamp({out.size(memory.shape[inner])} - {indices[inner]})"
    return total([out.pointer(memory), *steps]), tests, inside


def _read_once(out: Emitter, op: Op, vector: int, read: Callable[[Number, str], None]) -> None:
    """Calls `read` once for the registers whose indices are known to be equal, and copies the result among them."""
    variable = out.declare(op.result)
    digits, differs = distinct_registers(layout_of(op.result), op["repeats"])
    reads = math.prod(digit.size for digit in digits[1::2])
    with out.repeated(reads, vector) as i:
        first = spread(i, digits, differs)
        read(first, total([variable, first]) if op.result.rank else f"&{variable}")
    if copies := register_count(op.result) // reads - 1:
        with out.repeated(reads) as i, out.repeated(copies + 1, name="j") as j:
            first = spread(i, digits, differs)
            out.line(f"{variable}[{first + spread(j, digits, [not d for d in differs])}] = {variable}[{first}];")


def gather(out: Emitter, op: Op) -> None:
    if is_flagged(op):
        look_back.poll(out, op)
        return
    vector = _vector(op, op.result)

    def read(i: Number, target: str) -> None:
        address, tests, inside = _element(out, op, i, vector)
        out.line(load_statement(target, vector, address, " && ".join(tests), inside))

    _read_once(out, op, vector, read)


def _within_limits(out: Emitter, op: Op, indices: Sequence[str]) -> str:
    tested = (axis for axis in range(-len(indices), 0) if axis not in op.attributes.get("kept", ()))
    return " && ".join(f"within({indices[axis]}, {out.size(op['limits'][axis])})" for axis in tested)


def take(out: Emitter, op: Op) -> None:
    source, vector = op.operands[0], op["vector"]

    def read(i: Number, target: str) -> None:
        indices = _indices(out, op, i)
        tests = _within_limits(out, op, indices)
        if indices:
            address = shared_address(out, source, [f"int({index})" for index in indices])
        else:
            address = "&" + out.array(source, "")
        out.line(load_statement(target, vector, f"(const {C_TYPES[source.dtype]}*)({address})", tests, None))

    _read_once(out, op, vector, read)


def shuffle(out: Emitter, op: Op) -> None:
    """The tables of routes are constants, so once the loop is unrolled each element is one move or one shuffle."""
    source, distances = op.operands[0], op["distances"]
    indices, taken = op.operands[1 : source.rank + 1], op.operands[-1]
    held, variable = out.array(source, "held"), out.declare(op.result)
    with out.repeated(len(distances)) as i:

        def table(stem: str, entries: Sequence[int]) -> str:
            name = out.names.fresh(stem)
            for line in textwrap.wrap(f"constexpr short {name}[] = {{{', '.join(map(str, entries))}}};", 108):
                out.line(line)
            return f"{name}[{i}]"

        positions = [grouped(out.element(index, i)) for index in indices]
        own = f"{held}[{table('source', op['registers'])}]"
        ways = {
            OWN_THREAD: own,
            OTHER_LANE: f"shuffle_from({own}, {_lane_of(layout_of(source), positions)})",
            OTHER_WARP: out.element(taken, i),
        }
        *others, last = sorted(set(distances))
        distance = table("distance", distances) if others else ""
        choices = "".join(f"{distance} == {way} ? {ways[way]} : " for way in others)
        out.line(f"{variable}[{i}] = {choices}{ways[last]};")
        if tests := _within_limits(out, op, positions):
            out.line(f"if (!({tests})) {variable}[{i}] = {literal(0, source.dtype)};")


def _lane_of(layout: Layout, positions: Sequence[str]) -> str:
    """The lane that holds an element. Of several replicas, it is the one nearest to this thread."""
    parts = []
    for digit, place in places(layout.lanes_and_warps()[0]):
        number, unit = ("tid", place) if digit.axis is None else (f"unsigned({positions[digit.axis]})", digit.stride)
        parts.append(times(f"{number if unit == 1 else f'{number} / {unit}'} % {digit.size}", place))
    return total(parts)


def _atomic(out: Emitter, combine: str, dtype: DType, address: str, element: str) -> str:
    has_instruction = combine == "add" if dtype.is_float else dtype.itemsize >= 4
    if has_instruction or combine in SWAPS:
        return f"atomic_{combine}({address}, {element});"
    # A call can make ptxas ignore `setmaxnreg`, or serialise MMAs, so those kernels inline the loop.
    update, type = "atomic_update" if out.role or out.has_async_mma else "call_atomic_update", C_TYPES[dtype]
    changed = elementwise(combine, ["stored", "piece"], dtype)
    return f"{update}({address}, {element}, []({type} stored, {type} piece) {{ return {changed}; }});"


def rooms(out: Emitter, tile: Value, lengths: Sequence[Size], i: Number) -> Iterator[tuple[int, str]]:
    """Each axis that has padding past its length, and how far that lies beyond register `i`."""
    layout = layout_of(tile)
    for axis in (axis for axis, length in enumerate(lengths) if not at_most(tile.shape[axis], length)):
        yield axis, f"{out.room(lengths[axis], layout, axis)} - {grouped(str(coordinate(i, layout.registers, axis)))}"


def _clipped(
    out: Emitter, op: Op, tile: Value, lengths: Sequence[Size], i: Number, vector: int
) -> tuple[str, list[str], str | None]:
    """The same as `_element`, for a tile whose padding lies past `lengths`."""
    address, tests, inside = _element(out, op, i, vector)
    for axis, room in rooms(out, tile, lengths, i):
        if axis == op["along"] and vector > 1:
            inside = f"least({inside}, {room})" if inside else room
        else:
            tests.append(f"{room} > 0")
    return address, tests, inside


def _fetch_and_update(out: Emitter, op: Op) -> None:
    tile, name = op.result, f"{op.operands[0].name}_tile"
    updates, found = [out.array(update, name) for update in updates_of(op)], out.declare(tile)
    guards = out.first_replica(layout_of(tile)) + out.guards
    with out.repeated(register_count(tile)) as i:
        address, tests, _ = _clipped(out, op, tile, op["extent"], i, 1)
        update = _atomic(out, op["combine"], tile.dtype, address, ", ".join(f"{x}[{i}]" for x in updates))
        out.line(f"{found}[{i}] = {literal(0, tile.dtype)};")
        out.line(guarded([" && ".join(tests + guards)], f"{found}[{i}] = {update}"))


def scatter(out: Emitter, op: Op) -> None:
    if is_flagged(op):
        look_back.publish(out, op)
        return
    if op.results:
        _fetch_and_update(out, op)
        return
    tile = op.operands[1]
    variable = out.array(tile, f"{op.operands[0].name}_tile")
    vector = _vector(op, tile) if not op["combine"] or has_vector_atomics(op) else 1
    guards = out.first_replica(layout_of(tile) if tile.rank else None) + out.guards
    with out.repeated(register_count(tile), vector) as i:
        address, tests, inside = _clipped(out, op, tile, op["extent"], i, vector)
        condition = " && ".join(tests + guards)
        if op["combine"] and vector > 1:
            out.line(add_statement(out, tile.dtype, total([variable, i]), vector, address, condition, inside))
        elif op["combine"]:
            update = _atomic(out, op["combine"], tile.dtype, address, f"{variable}[{i}]" if tile.rank else variable)
            out.line(guarded([condition], update))
        else:
            source = total([variable, i]) if tile.rank else f"&{variable}"
            out.line(store_statement(source, vector, address, condition, inside))
