"""Prints the transposition or permutation of a tile from shared memory to shared memory, and transposing loads.

A warp moves a few blocks at a time. In each access, the lanes of a wavefront either cover a row of the banks or take
rows that differ modulo 8, so none of the three swizzles gives a bank conflict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number, coordinate, times, total
from tkdsl.backends.cuda.codegen.memory.loads_stores import load_or_store_shared, shared_address, shared_place
from tkdsl.backends.cuda.codegen.memory.signals import arrive_once_a_warp
from tkdsl.backends.cuda.codegen.scalars import C_TYPES
from tkdsl.ir.core import Op, Shared
from tkdsl.ir.layouts import WARP, Digit, Layout
from tkdsl.ir.ops.scheduled import channels_of, layout_of
from tkdsl.lowering.gpu.layouts.bank_conflicts import is_transposed_fragment

BATCH = 4  # blocks that a warp loads before it stores any
# The row whose address each lane gives to `ldmatrix`, so that a thread gets four consecutive rows. Half of the threads
# get their two pairs in the other order, which keeps each matrix's rows apart modulo 8.
_CONSECUTIVE_ROWS = "(tid % 32 / 16 * 16 + tid % 8 / 2 * 4 + tid % 2 + (tid / 8 ^ tid / 4) % 2 * 2)"
_SWAPS_PAIRS = "tid / 2 % 2"


def transform(out: Emitter, op: Op) -> None:
    assert out.role is not None
    ring, (tile,) = out.rings[op["channel"]], channels_of(out.grid)[op["channel"]].tiles
    with out.braces():
        out.line(f"{ring}.acquire();")
        out.line(f"const int tile = {ring}.tile({ring}.newest.slot);")
        _Mover(out, op, tile, "tile", out.role.first_thread, out.role.threads).print()
        arrive_once_a_warp(out, channels_of(out.grid)[op["channel"]], f"{ring}.full_barrier()")


def store_shared(out: Emitter, op: Op) -> None:
    if not isinstance(op.operands[0].type, Shared):
        return load_or_store_shared(out, op)
    assert isinstance(op.result.type, Shared)
    name = out.variables[op.result] = out.names.fresh(op.result.name or "transposed")
    out.line(f"constexpr int {name} = {op['offset']};")
    return _Mover(out, op, op.result.type, name, 0, out.role.threads if out.role else out.grid["threads"]).print()


def load_shared(out: Emitter, op: Op) -> None:
    (tile,), layout = op.operands, layout_of(op.result)
    if not is_transposed_fragment(op):
        return load_or_store_shared(out, op)
    rows, warps = layout.registers[0].axis, layout.lanes_and_warps()[1]
    variable, by_warp = out.declare(op.result), Layout.of([], [Digit(None, WARP, 0), *warps])
    axes = range(tile.rank)
    own = [total([out.thread_offset(by_warp, axis), _CONSECUTIVE_ROWS if axis == rows else "0"]) for axis in axes]
    with out.repeated(register_count(op.result), 16) as i:
        words = out.names.fresh("words")
        out.line(f"unsigned {words}[4];")
        place = [coordinate(i, layout.registers, axis) for axis in axes]
        out.call("ldmatrix_trans", [words, shared_address(out, tile, own, place)])
        out.line(f"transpose_bytes({words}, {_SWAPS_PAIRS}, false);")
        return out.line(f"from_words({total([variable, i])}, {words});")


Place = Callable[[Sequence[str], Sequence[str]], str]  # an address, from a lane's offsets and an access's


@dataclass
class _Mover:
    """Pairs of offsets are along `axes`: first the one that warps share out, and then the one that a batch follows."""

    out: Emitter
    op: Op
    target: Shared
    target_start: str
    first_thread: int
    threads: int

    @property
    def source(self) -> Shared:
        tile = self.op.operands[0].type
        assert isinstance(tile, Shared)
        return tile

    def print(self) -> None:
        if self.source.layout.inner == self.target.layout.inner:
            self._pair_up()
        elif self.target.dtype.itemsize == 1:
            self._transpose_bytes()
        else:
            self._transpose_words()

    @contextmanager
    def _batches(self, axes: Sequence[int], block: tuple[int, int], most: int) -> Iterator[tuple[int, Place, Place]]:
        """A loop over this warp's batches. Gives the blocks in each, and their places in the source and the target."""
        out, (strips, steps) = self.out, (self.target.static_shape[axis] // n for axis, n in zip(axes, block))
        batch, unit = steps if steps <= most else math.gcd(steps, most), out.names.fresh("batch")
        corner = times(f"{unit} % {strips}", block[0]), times(f"{unit} / {strips}", batch * block[1])
        corner = corner if batch < steps else (times(unit, block[0]), "0")

        def placer(tile: Shared, start: str) -> Place:
            def place(lane: Sequence[str], access: Sequence[str]) -> str:
                parts = (dict(zip(axes, part)) for part in (map(total, zip(corner, lane)), access))
                coordinates = ([part.get(axis, "0") for axis in range(tile.rank)] for part in parts)
                return total(["shared", start, shared_place(tile, *coordinates)])

            return place

        warp = f"(tid - {self.first_thread}) / 32" if self.first_thread else "tid / 32"
        count, warps = strips * steps // batch, self.threads // WARP
        with out.braces(f"ROLLED for (unsigned {unit} = {warp}; {unit} < {count}; {unit} += {warps})"):
            yield batch, placer(self.source, out.variables[self.op.operands[0]]), placer(self.target, self.target_start)

    def _transpose_bytes(self) -> None:
        """A block is 32 rows of 16 bytes. Half of the threads write their two columns in the other order."""
        out, is_permuted = self.out, "strides" in self.op.attributes
        with self._batches(self.target.layout.order, (16, 32), BATCH) as (batch, source, target):
            words, rows = out.names.fresh("words"), "tid % 32" if is_permuted else _CONSECUTIVE_ROWS
            out.line(f"unsigned {words}[{batch}][4];")
            with out.repeated(batch) as i:
                out.call("ldmatrix_trans", [f"{words}[{i}]", source(("0", rows), ("0", str(i * 32)))])
            with out.repeated(batch) as i:
                own = f"{words}[{i}]"
                out.line(f"transpose_bytes({own}, {'false' if is_permuted else _SWAPS_PAIRS}, tid / 16 % 2);")
                if self.op.name == "transform":  # Only the GPUs that have transform warps are sure to have `stmatrix`.
                    lane = "(tid % 8 * 2 + (tid / 8 ^ tid / 4) % 2)", "tid / 16 % 2 * 16"
                    out.call("stmatrix", [target(lane, ("0", str(i * 32))), *(f"{own}[{j}]" for j in range(4))])
                    return
                with out.repeated(4, name="j") as j:  # The swizzle joins the lane's row and the access's by XOR.
                    lane = "tid / 4 % 8 * 2 + tid / 16 % 2", "tid % 4 * 4"
                    access = str(j.digit(1, 2)), str(i * 32 + j.digit(2, 2) * 16)
                    out.call("write<1>", [target(lane, access), f"{own} + j"])

    def _transpose_words(self) -> None:
        """The lanes lie along the rows of the tile that has the wider panels, and move vectors of the other."""
        out, reads_vectors = self.out, self.target.layout.swizzle > self.source.layout.swizzle
        axes = (self.source if reads_vectors else self.target).layout.order
        lanes = math.gcd(self.target.static_shape[axes[0]], WARP)
        depth, lane = 4 * WARP // lanes, (f"tid % {lanes}", f"tid % 32 / {lanes} * 4" if lanes < WARP else "0")
        with self._batches(axes, (lanes, depth), BATCH) as (batch, source, target):
            held = out.names.fresh("held")
            out.line(f"{C_TYPES[self.target.dtype]} {held}[{4 * batch}];")

            def access(i: Number) -> tuple[str, str]:
                return "0", str(i.digit(1, 4) + i.digit(4, batch) * depth)

            read, written = (4, 1) if reads_vectors else (1, 4)
            with out.repeated(4 * batch, read) as i:
                out.call(f"read<{read}>", [total([held, i]), source(lane, access(i))])
            with out.repeated(4 * batch, written) as i:
                out.call(f"write<{written}>", [target(lane, access(i)), total([held, i])])

    def _pair_up(self) -> None:
        """Permutes 16-bit elements as `from_whole_words` says. A block is 8 rows, of which a thread reads a quarter."""
        out, each = self.out, self.op["strides"][1]
        row = "(tid / {0} % 8 / 2 + tid / {0} % 2 * 4)" if each == 8 else "tid / {0} % 8"
        with self._batches(self.target.layout.order, (8, 4 * each), BATCH * 8 // each) as (batch, source, target):
            words = out.names.fresh("words")
            out.line(f"unsigned {words}[{batch}][{each // 2}];")
            with out.repeated(batch) as i, out.repeated(each, 8, "j") as j:
                place = source((row.format(4), f"tid % 4 * {each}"), ("0", str(i * (4 * each) + j)))
                out.call("read<4>", [total([f"{words}[{i}]", j.digit(2, each)]), place])
            with out.repeated(batch) as i, out.repeated(each // 2, 4, "j") as j:
                place = target((row.format(1), "tid % 32 / 8 * 8"), ("0", str(i * (4 * each) + j * 8)))
                out.call("stmatrix", [place, *(f"pair_across({words}[{i}], {j + k})" for k in range(4))])
