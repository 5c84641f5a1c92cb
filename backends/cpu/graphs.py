"""Runs a graph as one native call, which walks a table of its kernel calls."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tkdsl.backends import cache
from tkdsl.backends.cpu.executable import CpuExecutable, Launch
from tkdsl.backends.cpu.llvm import native
from tkdsl.backends.cpu.program import STEP, WALK, Words
from tkdsl.backends.cpu.scratch import ALIGNMENT
from tkdsl.backends.cpu.threading import thread_pool
from tkdsl.backends.graphs import Places
from tkdsl.backends.interface import Call
from tkdsl.ir.sizes import round_up

_WALK_TYPE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)  # It releases the GIL itself.
HEADROOM = 1.25  # so that sizes which creep up seldom need a new arena. Pages that are never touched cost nothing.


class TableRow:
    """The kernel's address and its number of slots, and then for each slot a word of the call and an offset from it."""

    def __init__(self, executable: CpuExecutable, call: Call) -> None:
        launch, program = Launch(executable, call), executable.program
        self.executable, self.temporary_bytes = executable, launch.temporary_bytes
        self.results = launch.allocations[: program.results]
        row = [executable.library[STEP], 0, Words.SCRATCH, 0, Words.POOL, 0, Words.THREADS, 0]
        for (number,) in struct.iter_unpack("q", launch.fixed):
            row += Words.ZERO, number
        places = []
        for item in (*call.arguments, *self.results):
            if isinstance(item, np.generic):
                row += Words.ZERO, int.from_bytes(item.tobytes(), "little", signed=item.itemsize == 8)
            else:
                places.append(len(row))
                row += Words.ZERO, 0  # which the table fills in
        for offset in launch.temporaries:
            row += Words.ARENA, offset
        row[1] = len(row) // 2 - 1
        self.row, self.places = np.array(row, np.int64), np.array(places, np.int64)


class _Arenas(list[tuple[int, int, Any]]):
    """The free ones: each an address, a length and its owner. A call takes one, so threads and signal handlers get
    their own. All graphs share them, and they are freed with the last graph."""


_shared = weakref.WeakValueDictionary[str, _Arenas]()


def _new_arena(nbytes: int) -> tuple[int, int, Any]:
    array = np.empty(int(nbytes * HEADROOM) + ALIGNMENT, np.uint8)
    return round_up(array.ctypes.data, ALIGNMENT), array.nbytes - ALIGNMENT, array


class Table:
    """An arena holds the graph's arrays, then the slots of the call in progress, then each thread's scratch memory."""

    def __init__(self, rows: Sequence[TableRow], places: Places, buffers: int) -> None:
        self.rows, self.order, self.walk = rows, places.order, _walker()[0]
        self.arenas = _shared.setdefault("arenas", _Arenas())
        lengths, counts = np.array([(len(row.row), len(row.places)) for row in rows])[places.order].T
        heading, order = [len(places.order), places.arena_bytes], places.order.tolist()
        self.table = np.concatenate([heading, *[rows[i].row for i in order]])
        starts = np.repeat(np.cumsum(lengths) - lengths + len(heading), counts)
        at = starts + np.concatenate([rows[i].places for i in order])
        self.table[at], self.table[at + 1] = places.buffers + Words.ARENA, places.offsets
        self.address = self.table.ctypes.data
        self.scratch_offset = round_up(places.arena_bytes + 4 * int(lengths.max()), ALIGNMENT)
        self.scratch_bytes = max(row.executable.program.scratch_bytes for row in rows)
        self.pack = struct.Struct(f"{Words.ARENA + 1 + buffers}Q").pack
        self.wants_threads = True  # until a run shows that every launch is small

    def run(self, addresses: Sequence[int]) -> None:
        pool, threads = thread_pool.team(with_torch=True) if self.wants_threads else (0, 1)
        needed, arenas = self.scratch_offset + self.scratch_bytes * threads, self.arenas
        try:
            arena = arenas.pop()
        except IndexError:
            arena = _new_arena(needed)
        if arena[1] < needed:
            del arena  # before there is another
            arena = _new_arena(needed)
        try:
            words = self.pack(0, arena[0] + self.scratch_offset, pool, threads, arena[0], *addresses)
            outcome = self.walk(self.address, words)
        finally:
            arenas.append(arena)
        if outcome < 0:
            self.rows[self.order[~outcome]].executable.raise_failure()
        self.wants_threads = outcome != 0


@functools.cache
def _walker() -> tuple[Any, native.Library]:
    def build() -> bytes:
        from tkdsl.backends.cpu.codegen.table_walker import compile_walker

        return compile_walker(native.host())

    parts = native.host(), native.VERSION, cache.compiler_version("backends/cpu")
    library = native.Library(cache.cached("walker", parts, build), WALK)
    return _WALK_TYPE(library[WALK]), library
