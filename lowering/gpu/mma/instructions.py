"""One description of each tensor-core instruction. The passes, the cost model and the printer all read it."""

from __future__ import annotations

from dataclasses import dataclass

from tkdsl.ir.core import Op
from tkdsl.ir.dtypes import DType
from tkdsl.ir.layouts import WARP, WARPGROUP, Digit, Layout
from tkdsl.ir.ops.scheduled import REGISTERS, SHARED_MEMORY, TENSOR_MEMORY


@dataclass(frozen=True)
class MmaInstruction:
    """`D = A @ B + C`, whose smallest D lies with a group of `threads`."""

    name: str
    threads: int
    rows: int  # M
    column_step: int  # Tiles are padded to a multiple of this along N.
    widest: tuple[int, ...]  # N at most, in a block with one, two or three consumer warpgroups
    depth_bytes: int  # K
    a_spaces: tuple[str, ...]  # the memory spaces that it can read A from
    b_spaces: tuple[str, ...]
    accumulator_space: str
    transposed_sizes: tuple[int, ...]  # Elements of other sizes must be K-major in shared memory.
    completion: str  # "in order" if the next instruction may read D; or by a "wait group"; or at an "mbarrier"

    @property
    def is_asynchronous(self) -> bool:
        return self.completion != "in order"

    @property
    def reads_shared(self) -> bool:
        """If it does not, each warp loads its fragments with `ldmatrix`, and they take registers."""
        return SHARED_MEMORY in self.b_spaces

    @property
    def warpgroup_rows(self) -> int:
        return self.rows * WARPGROUP // self.threads

    def depth(self, dtype: DType) -> int:
        return self.depth_bytes // dtype.itemsize

    def can_transpose(self, dtype: DType) -> bool:
        return dtype.itemsize in self.transposed_sizes

    def columns(self, total: int, warpgroups: int, unit: int = 0) -> int:
        """The widest N that divides `total`, and is a multiple of `unit`."""
        widest = self.widest[warpgroups - 1]
        unit = min(unit or self.column_step, widest)
        return max(n for n in range(unit, widest + 1, unit) if total % n == 0)

    def fragment(self, run: int = 2) -> Layout:
        """The fragment layout of `rows` by `4 * run` elements of D, or of A with `run` elements to a register."""
        threads = [Digit(1, 4, run), Digit(0, 8, 1), Digit(0, self.threads // WARP, 16)]
        return Layout.of([Digit(1, run, 1), Digit(0, 2, 8)], threads)


MMA_SYNC = MmaInstruction(
    name="mma.sync",
    threads=WARP,
    rows=16,
    column_step=16,  # One `ldmatrix.x4` loads B for two instructions of 8 columns.
    widest=(8, 8, 8),
    depth_bytes=32,
    a_spaces=(REGISTERS,),
    b_spaces=(REGISTERS,),
    accumulator_space=REGISTERS,
    transposed_sizes=(2,),
    completion="in order",
)
WGMMA = MmaInstruction(
    name="wgmma",
    threads=WARPGROUP,
    rows=64,
    column_step=16,
    widest=(256, 256, 192),  # ptxas must fit one instruction in the registers at entry, whatever `setmaxnreg` adds.
    depth_bytes=32,
    a_spaces=(REGISTERS, SHARED_MEMORY),
    b_spaces=(SHARED_MEMORY,),
    accumulator_space=REGISTERS,
    transposed_sizes=(2,),
    completion="wait group",
)
TCGEN05 = MmaInstruction(
    name="tcgen05",
    threads=WARPGROUP,
    rows=64,  # or twice as many, at twice the rate
    column_step=16,
    widest=(256, 256, 256),
    depth_bytes=32,
    a_spaces=(TENSOR_MEMORY, SHARED_MEMORY),
    b_spaces=(SHARED_MEMORY,),
    accumulator_space=TENSOR_MEMORY,
    transposed_sizes=(1, 2),
    completion="mbarrier",
)
_BY_NAME = {instruction.name: instruction for instruction in (MMA_SYNC, WGMMA, TCGEN05)}


def instruction_of(matmul: Op) -> MmaInstruction:
    return _BY_NAME[matmul["mma"]]
