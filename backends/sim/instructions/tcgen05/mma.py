"""tcgen05.mma: dense, sparse or block-scaled, in one block or across a pair."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tkdsl.errors import BackendError, BoundsError

from ...execution.lanes import WARP, WARPS, Lanes
from ...execution.machine import Block, Step, Warpgroup
from ...floats import encode
from ...memory.tensor_memory import ALL_BANDS, POISON_UPPER_HALF, lane_and_column
from ...ptx.opcodes import instruction
from ...ptx.operands import Instruction
from ...ptx.types import BITS, DTYPES, U8, U16, U32, Array
from ...race_detection.tensor_shadow import BAND, BANDS
from .. import fragments, sparsity
from ..descriptors import Operand, operand_matrix
from .instruction_descriptor import OPERAND_TYPES, Form, Mma, decode_descriptor
from .issue import CTA_GROUP, Issue, cta_group, issues

_DEPTH_BYTES = 32
_SCALES_PER_ROW = {"mxf8f6f4": 1, "mxf4": 2, "mxf4nvf4": 4}
_LANES = BAND * BANDS


class Operands(NamedTuple):
    """One thread's values. Each is a tensor memory address, but for the descriptors of shared memory."""

    d: int
    a: int
    b: int
    descriptor: int
    accumulates: int
    metadata: int = 0
    a_scales: int = 0
    b_scales: int = 0


class Product:
    """One MMA, as a thread issues it."""

    def __init__(self, issue: Issue, form: Form, operands: Operands) -> None:
        self.issue, self.form, self.operands = issue, form, operands
        self.mma: Mma = decode_descriptor(operands.descriptor, form)
        self.rows = self.mma.rows // form.blocks  # in each block
        self.touch = issue.touch((operands.d, self.mma.rows, self.mma.columns, form.kind))
        # With M = 64, D and A lie in the lower or the upper 16 lanes of each 32.
        lane, _ = lane_and_column(operands.d)
        self.first_lane = BAND if self.mma.rows == 64 and lane == BAND else 0
        self.bands = slice(self.first_lane // BAND, BANDS, 2) if self.mma.rows == 64 else ALL_BANDS

    def run(self) -> int:
        """Give the FLOP."""
        mma, form, operands = self.mma, self.form, self.operands
        depth_bytes = _DEPTH_BYTES * (1 + form.is_sparse)
        share = Operand(mma.columns // form.blocks, depth_bytes, mma.b_type, mma.b_is_mn_major)
        b = np.concatenate([self._shared(block, operands.b, share) for block in self.issue.blocks])
        for block in self.issue.blocks:
            a = self._a(block)
            if form.is_sparse:
                sums = sparsity.multiply(a, self._metadata(block), b.T)
            elif form.scales_per_row:
                a_scales = self._scales(block, "A", operands.a_scales, len(a), mma.a_scale_byte)
                b_scales = self._scales(block, "B", operands.b_scales, len(b), mma.b_scale_byte)
                sums = fragments.multiply_scaled(a, a_scales, b.T, b_scales.T)
            else:
                sums = fragments.multiply(a, b.T)
            self._accumulate(block, -sums if mma.negates else sums)
        return 2 * mma.rows * b.size

    def _shared(self, block: Block, descriptor: int, operand: Operand) -> Array:
        return operand_matrix(self.issue.read_shared(block, descriptor, operand), operand)

    def _tile(self, block: Block, what: str, address: int, columns: int, is_written: bool = False) -> Array:
        lane, column = lane_and_column(address)
        if lane != self.first_lane:
            raise BoundsError(f"{what} must start at lane {self.first_lane} of tensor memory, not {lane}")
        return block.tensor_memory.tile(self.touch, self.bands, column, columns, is_written)

    def _read(self, block: Block, what: str, address: int, columns: int) -> Array:
        """By lane and column."""
        return np.ascontiguousarray(self._tile(block, what, address, columns)).reshape(-1, columns)

    def _a(self, block: Block) -> Array:
        mma, address = self.mma, self.operands.a
        if not self.form.a_in_tensor_memory:
            return self._shared(block, address, Operand(self.rows, _DEPTH_BYTES, mma.a_type, mma.a_is_mn_major))
        if self.first_lane:
            raise BackendError("an A in the upper 16 lanes of each 32 is not simulated")
        return fragments.numbers(self._read(block, "A", address, _DEPTH_BYTES // 4), mma.a_type)

    def _metadata(self, block: Block) -> Array:
        """The bytes of each row."""
        address, mma = self.operands.metadata, self.mma
        if address % 2:
            raise BoundsError("sparsity metadata must start on an even column; the selector chooses the odd one")
        if BITS[mma.a_type] == 8:
            return self._read(block, "the metadata", address, 2).view(U8)
        # In each 16 lanes, the upper eight have the second half of k, and a word's upper half has row m + 8.
        halves = self._read(block, "the metadata", address + mma.sparsity_selector, 1).view(U16)
        return halves.reshape(BANDS, 2, 8, 2).transpose(0, 3, 2, 1).reshape(_LANES, 2).view(U8)

    def _scales(self, block: Block, name: str, address: int, extent: int, first_byte: int) -> Array:
        """By row of A or column of B. Each quarter of the lanes has a copy, with 32 of them in each column."""
        words = self._read(block, f"the scales of {name}", address, -(-extent // WARP))
        by_place = words.view(U8).reshape(WARPS, WARP, -1, 4)[..., first_byte : first_byte + self.form.scales_per_row]
        copies = by_place.transpose(0, 2, 1, 3).reshape(WARPS, -1, self.form.scales_per_row)[:, :extent]
        if np.count_nonzero(copies != copies[0]):
            raise BackendError(
                f"the scales of {name} differ between the quarters of tensor memory's lanes",
                hint="every warp must store them all, or tcgen05.cp copy them with .warpx4",
            )
        return fragments.scale_factors(copies[0], self.mma.scale_type)

    def _accumulate(self, block: Block, sums: Array) -> None:
        d_type = self.mma.d_type
        if self.form.blocks == 2 and self.rows == 64:  # the upper 64 lanes take the second half of the columns
            sums = np.concatenate(np.hsplit(sums, 2))
        tile = self._tile(block, "D", self.operands.d, sums.shape[1], is_written=True)
        sums = sums.reshape(tile.shape)
        if self.operands.accumulates:
            sums = sums + fragments.numbers(tile.astype(U16) if d_type == "f16" else tile, d_type)
        if d_type == "f16":
            tile[:] = encode(sums, "f16").view(U16).astype(U32) | POISON_UPPER_HALF
        else:
            tile.view(DTYPES[d_type])[:] = fragments.narrow_sums(sums, d_type, saturates=False)


@instruction(
    f"tcgen05 mma {CTA_GROUP} kind::f16|kind::tf32|kind::f8f6f4|kind::i8",
    f"tcgen05 mma {CTA_GROUP} kind::mxf8f6f4 block_scale [block32|scale_vec::1X]",
    f"tcgen05 mma {CTA_GROUP} kind::mxf4 block_scale [block32|scale_vec::2X]",
    f"tcgen05 mma {CTA_GROUP} kind::mxf4nvf4 block_scale block16|scale_vec::4X",
    f"tcgen05 mma sp {CTA_GROUP} kind::f16|kind::f8f6f4|kind::i8",
)
def multiply(ins: Instruction) -> Step:
    op, line, blocks = ins.opcode, ins.line, cta_group(ins)
    kind = op.choice([f"kind::{name}" for name in OPERAND_TYPES]).removeprefix("kind::")
    if kind == "i8":
        ins.require_target("sm_100a")
    scales = _SCALES_PER_ROW.get(kind, 0)
    names = ["d", "a", "b", "metadata", "descriptor"] if "sp" in op else ["d", "a", "b", "descriptor"]
    if scales:
        names += ["a_scales", "b_scales"]
    elif any(text.startswith("{") for text in ins.operands):
        names.append("mask")
    texts = dict(zip([*names, "accumulates"], ins.expect(len(names) + 1)))
    form = Form(kind, blocks, "sp" in op, texts["a"].startswith("["), scales)
    if form.a_in_tensor_memory and (scales or form.is_sparse):
        raise BackendError("a sparse or block-scaled A in tensor memory is not simulated")
    mask = [ins.reader(text, "b32") for text in ins.vector(texts.pop("mask"), 4 * blocks)] if "mask" in texts else []
    types = {"b": "b64", "descriptor": "b32", "accumulates": "pred", "a": "" if form.a_in_tensor_memory else "b64"}
    readers = {
        name: ins.reader(text, types[name]) if types.get(name) else ins.address(text, "tensor").read
        for name, text in texts.items()
    }

    def step(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        for issue in issues(group, lanes, line, "tcgen05.mma"):
            if any(read(registers)[issue.thread] for read in mask):
                raise BackendError("a tcgen05.mma that disables output lanes is not simulated")
            operands = Operands(**{name: int(read(registers)[issue.thread]) for name, read in readers.items()})
            group.launch.tally.flops[line] += Product(issue, form, operands).run()

    return step
