"""Prints the ops that fill and drain channels."""

from __future__ import annotations

from tkdsl.backends.cuda import plan, prelude
from tkdsl.backends.cuda.accesses import Window, load_statement
from tkdsl.backends.cuda.digits import Number, times, total
from tkdsl.backends.cuda.emitter import Emitter
from tkdsl.backends.cuda.scalars import C_TYPES
from tkdsl.backends.interface import VECTOR_BYTES
from tkdsl.ir.core import Op, Shared
from tkdsl.ir.ops import window_axes
from tkdsl.ir.sizes import maximum
from tkdsl.lowering.gpu.roles import LONGEST_BOX

PRODUCER_BARRIER = 2


def declare_rings(out: Emitter) -> None:
    for channel in out.grid["channels"]:
        name = out.rings[channel.name] = out.names.fresh(f"{channel.name}_ring")
        shape = f"{channel.offset}, {channel.slot_bytes}, {channel.depth}"
        out.line(
            f"Slots<{shape}> {name};" if channel.barriers is None else f"Ring<{shape}, {channel.barriers}> {name};"
        )


def _tile(out: Emitter, op: Op) -> Shared:
    tile: Shared = next(channel.tile for channel in out.grid["channels"] if channel.name == op["channel"])
    return tile


def receive(out: Emitter, op: Op) -> None:
    out.variables[op.result] = out.names.fresh(op.result.name or f"{op['channel']}_tile")
    out.line(f"const int {out.variables[op.result]} = {out.rings[op['channel']]}.receive();")


def release(out: Emitter, op: Op) -> None:
    out.line(f"{out.rings[op['channel']]}.release();")


def copy(out: Emitter, op: Op) -> None:
    with out.braces():
        out.line(f"const int tile = {out.rings[op['channel']]}.acquire();")
        _copy_by_threads(out, op, 0, out.grid["threads"], asynchronous=True)


def send(out: Emitter, op: Op) -> None:
    assert out.role is not None
    role, tile = out.role, _tile(out, op)
    leader = f"if (tid == {role.first_thread})" if role.active > 1 else ""
    meet = f"meet<{PRODUCER_BARRIER}, {role.active}>();"

    def by_hand() -> None:
        _copy_by_threads(out, op, role.first_thread, role.active, asynchronous=False)
        out.line("fence_async_proxy();")
        out.line(meet)
        out.line(f"{leader} mbarrier_arrive(filled);")

    def by_tma() -> None:
        if not leader:
            return _copy_by_tma(out, op, tile)
        out.line(meet)  # so that no warp falls a whole phase behind
        with out.braces(leader):
            return _copy_by_tma(out, op, tile)

    with out.braces():
        out.line("unsigned filled;")
        out.line(f"const int tile = {out.rings[op['channel']]}.acquire(filled);")
        if not op["overhang"]:
            return by_tma() if op["tma"] else by_hand()
        with out.braces(f"if ({out.size(maximum(*op['overhang']))} > 0)"):
            by_hand()
        with out.braces("else"):
            return by_tma()


def _copy_by_tma(out: Emitter, op: Op, tile: Shared) -> None:
    memory, axes, shape = op.operands[0], window_axes(op), tile.static_shape
    row_axis, inner_axis = tile.layout.order
    width = tile.layout.swizzle or shape[inner_axis] * tile.dtype.itemsize
    rows = max(n for n in range(8, LONGEST_BOX + 1, 8) if shape[row_axis] % n == 0)
    box = {axes[row_axis]: rows, axes[inner_axis]: width // tile.dtype.itemsize}
    order = (*(axis for axis in range(memory.rank) if axis != axes[inner_axis]), axes[inner_axis])
    parameter = plan.TensorMap(memory, order, tuple(box.get(axis, 1) for axis in order), tile.layout.swizzle)
    tensor_map = out.parameter(parameter, "const __grid_constant__ TensorMap", f"{memory.name}_map")
    load = out.use(prelude.tma_load(memory.rank))
    out.line(f"mbarrier_expect(filled, {tile.nbytes});")
    for column in range(0, shape[inner_axis], box[axes[inner_axis]]):
        for row in range(0, shape[row_axis], rows):
            moved = {axes[row_axis]: row, axes[inner_axis]: column}
            where = (out.small_size(op["origin"][axis] + moved.get(axis, 0)) for axis in reversed(order))
            offset = column * tile.dtype.itemsize * shape[row_axis] + row * width
            out.line(f"{load}({total(['tile', str(offset)])}, {tensor_map}, filled, {', '.join(where)});")


def _copy_by_threads(out: Emitter, op: Op, first_thread: int, threads: int, asynchronous: bool) -> None:
    """Each thread moves 16 bytes at a time, with zeros for all the padding. Only aligned ones can be asynchronous."""
    tile = _tile(out, op)
    shape, (row_axis, inner_axis) = tile.static_shape, tile.layout.order
    length = VECTOR_BYTES // tile.dtype.itemsize
    across, rows = (tile.layout.swizzle // VECTOR_BYTES or shape[inner_axis] // length), shape[row_axis]
    chunks = tile.nbytes // VECTOR_BYTES
    window, at = Window(out, op, shape), ["0"] * tile.rank
    vector = window.vector(length) if window.inner == inner_axis else 1
    window.corner(at)
    check = window.bounds(at)
    # Chunks are numbered as they lie in shared memory, so that neighbouring threads write to different banks.
    panels = chunks > across * rows
    at[row_axis] = f"chunk / {across}" + f" % {rows}" * panels
    at[inner_axis] = times(f"chunk % {across}", length) + f" + chunk / {across * rows} * {across * length}" * panels
    place = f"tile + swizzled<{tile.layout.swizzle}>(chunk * 16)" if tile.layout.swizzle else "tile + chunk * 16"

    def source(i: Number) -> tuple[str, str, str | None]:
        offsets = [total([code, i]) if axis == inner_axis else code for axis, code in enumerate(at)]
        return total(["corner", window.distance(offsets)]), *check(offsets, vector)

    if asynchronous and vector == length:
        with out.braces(out.unrolled(chunks, threads)):
            out.line("const int chunk = i + tid;")
            address, condition, inside = source(Number())
            count = f"{condition} ? {inside or length} : 0" if condition else inside or str(length)
            out.call(f"if (chunk < {chunks}) " * bool(chunks % threads) + "copy_async", [place, address, count])
        return
    first = f"tid - {first_thread}" if first_thread else "tid"
    with out.braces(f"ROLLED for (int chunk = {first}; chunk < {chunks}; chunk += {threads})"):
        out.line(f"{C_TYPES[tile.dtype]} piece[{length}];")
        out.each(length, lambda i: load_statement(total(["piece", i]), vector, *source(i)), vector)
        out.line(f"write<{length}>(shared + {place}, piece);")
