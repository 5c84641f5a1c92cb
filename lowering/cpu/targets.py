"""What the CPU lowering knows about a processor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tkdsl.ir.dtypes import DType, bfloat16, int8, int16, uint8, widened
from tkdsl.lowering.chip import Chip, Rates

CACHE_LINE = 64
HERTZ = 3e9  # assumed of every core, as by the default `Rates`


class DotInstruction(NamedTuple):
    """Multiplies 32-bit words that each hold several `element`s, and adds the products to a 32-bit sum."""

    name: str
    element: DType

    @property
    def group(self) -> int:
        return 4 // self.element.itemsize


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str  # in LLVM's form: "+avx2,-avx512f"
    l1_bytes: int
    l2_bytes: int
    cores: int
    l3_bytes: int = 32 << 20  # of all the cores together

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    @property
    def lanes(self) -> int:
        """The lanes in a vector of 32-bit numbers."""
        return self.vector_bytes // 4

    @property
    def unroll(self) -> int:
        """The unroll factor: the vectors that a loop iteration, or a row of the matmul microkernel, works on."""
        return self.registers // 8

    @property
    def granule(self) -> int:
        """The 32-bit elements in one unrolled iteration."""
        return self.lanes * self.unroll

    @property
    def longest_table(self) -> int:
        """The 32-bit entries that a variable permutation of lanes can choose between."""
        return 2 * self.lanes if self.has("avx2") else 0

    def permutes(self, dtype: DType) -> bool:
        return self.longest_table > 0 and dtype.itemsize <= 4

    @property
    def scratch_target(self) -> int:
        """The scratch bytes that one thread's tiles aim to stay within."""
        return 6 * min(max(self.l2_bytes, 1 << 19), 1 << 20)

    @property
    def largest_cached(self) -> int:
        """The bytes that a grid can read and write, and leave most of in cache for the next."""
        return (self.l3_bytes + self.cores * self.l2_bytes) * 3 // 4

    def masks_loads_of(self, dtype: DType) -> bool:
        """Whether a masked load is one instruction. Otherwise LLVM emits a branch for each lane."""
        return self.has("avx512bw") or (self.has("avx2") and dtype.itemsize >= 4)

    def masks_stores_of(self, dtype: DType) -> bool:
        """Whether a masked store is quick. AMD's processors run those of AVX2 from microcode."""
        return self.has("avx512bw") or (self.masks_loads_of(dtype) and not self.cpu.startswith("znver"))

    def panel_width(self, dtype: DType) -> int:
        """The columns of the matmul microkernel (NR in BLIS), and so of a packed panel."""
        return self.unroll * self.vector_bytes // max(widened(dtype).itemsize, 4)

    def dot_instruction(self, dtype: DType, other: DType) -> DotInstruction | None:
        if dtype is bfloat16 and self.has("bf16" if self.is_arm else "avx512bf16"):
            return DotInstruction("bfdot" if self.is_arm else "dpbf16ps", bfloat16)
        if dtype in (int8, uint8) and other is dtype and self.has("dotprod"):
            return DotInstruction("sdot" if dtype.signed else "udot", dtype)
        if dtype in (int8, uint8, int16) and self.has("sse2"):
            return DotInstruction("pmaddwd", int16)  # which LLVM fuses with its addition, where there is VNNI
        return None

    @property
    def chip(self) -> Chip:
        """Memory saturates long before the cores do."""
        core, cores, lanes = Rates(), self.cores, self.lanes / 8
        rates = Rates(
            memory=core.memory * math.sqrt(cores),
            cache=core.cache * cores,
            arithmetic=core.arithmetic * cores * lanes,
            special=core.special * cores * lanes,
            matmul=core.matmul * cores * lanes,
            launch_seconds=core.launch_seconds * min(cores, 4),
        )
        return Chip(
            cores,
            32768,
            512,
            widest_head=640,
            deepest_head=640,
            blocks_matmul_sums=True,
            merges_in_launch=False,
            cache_bytes=2 * cores * self.l2_bytes,
            sorts_in_cache=True,
            flattens_windows=True,
            streams_in_order=True,
            rates=rates,
        )
