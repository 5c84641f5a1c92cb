"""The machine parameters that fusion uses to divide whole-array work into tile loops, and to price the result."""

from __future__ import annotations

from dataclasses import dataclass

from tkdsl.ir.dtypes import DType

_TF32_PASSES = {"tf32": 2, "tf32x3": 6}  # in units of a 16-bit matmul


@dataclass(frozen=True)
class Rates:
    """What the whole machine does in a second. The defaults are round figures for one CPU core with 8 lanes."""

    memory: float = 15e9  # bytes
    cache: float = 40e9  # bytes that the workers load from cache
    arithmetic: float = 32e9  # elementwise ops
    special: float = 4e9  # exponentials, divisions and the like
    matmul: float = 48e9  # multiply-adds in float32
    tensor_cores: float | None = None  # multiply-adds of 16-bit operands, which overlap the loads
    launch_seconds: float = 1e-6
    iteration_seconds: float = 2e-8  # the overhead of one iteration of a tile loop, for one worker

    def on_tensor_cores(self, dtype: DType, precision: str | None) -> float | None:
        """Returns the rate of a matmul with such operands, or None if tensor cores do not take them."""
        if self.tensor_cores is None or (dtype.itemsize >= 4 and precision not in _TF32_PASSES):
            return None
        return self.tensor_cores / (dtype.itemsize / 2 if dtype.itemsize < 4 else _TF32_PASSES[precision or ""])


@dataclass(frozen=True)
class Chip:
    workers: int  # SMs or CPU cores: the number of grid iterations that run at once
    longest_row: int  # the longest axis that a tile may hold whole, in a launch without matmuls
    longest_matmul_axis: int  # the longest axis of a matmul that a tile may hold whole
    widest_head: int = 0  # the same for the result of a matmul of a matmul, whose tiles would each repeat the first
    deepest_head: int = 0  # and for the summed axis of that first one
    blocks_matmul_sums: bool = False  # each K tile is summed from zero, so its length affects the rounding
    sums_float8_in_full: bool = False  # whether its tensor cores accumulate fp8 as precisely as float16
    merges_in_launch: bool = True  # whether a schedule can split a reduction without a second launch
    longest_shared_row: int = 0  # the longest that several workers may hold in pieces, as the blocks of a cluster do
    fuses: bool = True  # Without fusion each op is a kernel of its own, which is the plan that any other has to beat.
    shared_bytes: int = 1 << 20  # what one worker has on chip for the operands of its matmuls
    cache_bytes: int = 1 << 20  # what all the workers together can keep in cache
    sorts_in_cache: bool = False  # whether a tile is sorted by radix passes, as on a CPU, or by a network in registers
    flattens_windows: bool = False  # whether a gather that runs on from row to row of an array becomes a plain load
    streams_in_order: bool = False  # whether a worker is slow unless it reads memory in order, as a CPU core is
    rates: Rates = Rates()

    def longest_sort(self, itemsize: int) -> int:
        """The most words that a tile may hold to sort them."""
        return 8 * self.longest_row if self.sorts_in_cache else 4 * self.longest_row // itemsize


HOPPER = Chip(
    workers=132,
    longest_row=16384,
    longest_matmul_axis=256,
    widest_head=640,  # An accumulator of 64 such rows takes five eighths of the registers.
    deepest_head=640,
    shared_bytes=227 << 10,
    cache_bytes=25 << 20,
    rates=Rates(3e12, 9e12, 30e12, 4e12, 18e12, 450e12, launch_seconds=2.4e-6, iteration_seconds=6e-8),
)
