"""What the scheduler has to know of a matmul with encoded operands, whose shapes are still the dense ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.ir.core import Op, Value
from tkdsl.ir.encodings import Encoding
from tkdsl.ir.layouts import BANKS_BYTES, TENSOR_LANES, VECTOR_BYTES, WARP
from tkdsl.ir.sizes import divide_up, round_up

METADATA_DEPTH = 64  # the elements along K whose positions fill one register in each thread
METADATA_INSTRUCTIONS = 12  # to load, pad and check that register
WIDENING_INSTRUCTIONS = 7  # to load four fp4 values, and make them fp8
EXTRA_SLOTS, WIDENED_SLOTS = 3, 2  # of the ring buffers through which the consumers feed `tcgen05`
STAGING_INSTRUCTIONS = 25  # a warp's waits and signals for one such slot


def encodings_of(dot: Op) -> tuple[Encoding | None, Encoding | None]:
    found: tuple[Encoding | None, Encoding | None] = dot.attributes.get("encodings", (None, None))
    return found


def encoding_of(tile: Value) -> Encoding | None:
    return tile.producer.attributes.get("encoding") if tile.producer else None


def may_be_rewritten(load: Op) -> bool:
    """Whether threads may move the signs of its scales onto this tile, in shared memory."""
    return "scaled_by" in load.attributes or ("encoding" in load.attributes and load["encoding"].is_signed)


def sparse_side(dot: Op) -> int | None:
    return next((side for side, x in enumerate(encodings_of(dot)) if x and x.is_sparse), None)


def is_scaled(dot: Op) -> bool:
    return all(encodings_of(dot))


def is_widened(dot: Op, side: int) -> bool:
    """Whether this operand is fp4, and the other fp8."""
    own, other = encodings_of(dot)[side], encodings_of(dot)[1 - side]
    return bool(own and other and own.bits < other.bits)


def multiplied_bytes(dot: Op) -> float:
    """What the instruction takes of A for each element along K. Its rate is in inverse proportion."""
    return max((x.bits for x in encodings_of(dot) if x), default=dot.operands[0].dtype.bits) / 8


def depth_granule(dot: Op, depth_bytes: int) -> int:
    """Tiles are padded to a multiple of this along K, so that the rows of both operands can be swizzled."""
    if sparse_side(dot) is not None:
        return METADATA_DEPTH
    return 8 * depth_bytes // min((x.bits for x in encodings_of(dot) if x), default=dot.operands[0].dtype.bits)


def decoding_work(dot: Op, swapped: bool, read: tuple[float, float], depth: int) -> tuple[float, float]:
    """The warp instructions and shared-memory wavefronts that feed the MMAs their metadata or scales.

    `read` counts the rows of A and the columns of B, each as often as a warp loads it.
    """
    if sparse_side(dot) is not None:
        registers = read[0] / 16 * depth / METADATA_DEPTH
        return METADATA_INSTRUCTIONS * registers, 2 * registers
    steps = depth * multiplied_bytes(dot) / 32
    loads = (read[0] / 16 + read[1] / 8) * steps
    bits = [x.bits for x in encodings_of(dot)[:: -1 if swapped else 1] if x]
    widened = sum(count / 4 * steps for count, own in zip(read, bits) if own < max(bits))
    return loads + WIDENING_INSTRUCTIONS * widened, loads + widened


def extra_columns(encoding: Encoding, rows: int, depth: int) -> int:
    """What an operand's extra takes of tensor memory."""
    return rows // (TENSOR_LANES if encoding.is_sparse else WARP) * divide_up(depth, 4 * encoding.block)


def slot_columns(dot: Op, shape: Sequence[int], depth: int) -> int:
    """For both operands of a matmul whose result has this shape. A ring buffer's slots are multiples of 8."""
    return round_up(sum(extra_columns(x, rows, depth) for x, rows in zip(encodings_of(dot), shape) if x), 8)


def staging_work(dot: Op, shape: Sequence[int], depth: int, warps: int) -> tuple[float, float]:
    """The warp instructions and shared-memory wavefronts with which the consumers feed `tcgen05`."""
    instructions, wavefronts = float(STAGING_INSTRUCTIONS * warps), 0.0
    for side, (encoding, rows) in enumerate(zip(encodings_of(dot), shape)):
        if encoding:
            # Each of four warps reads all the scales, and their signs are read once more.
            reads = encoding.bits / 4 if encoding.is_sparse else 4 + encoding.is_signed
            vectors = reads * rows / WARP * divide_up(depth // encoding.block, VECTOR_BYTES)
            each = METADATA_INSTRUCTIONS if encoding.is_sparse else 1 + encoding.is_signed
            instructions += vectors + each * 4 * extra_columns(encoding, rows, depth)
            wavefronts += vectors * WARP * VECTOR_BYTES / BANKS_BYTES
        if is_widened(dot, side):
            instructions += STAGING_INSTRUCTIONS * warps + WIDENING_INSTRUCTIONS * rows * depth / (4 * WARP)
            wavefronts += 1.5 * rows * depth / BANKS_BYTES
    return instructions, wavefronts


def window_bytes(columns: int, alignment: int) -> int:
    """The whole vectors that hold this many bytes, if those start at a multiple of `alignment`."""
    return round_up(columns + VECTOR_BYTES - math.gcd(alignment, VECTOR_BYTES), VECTOR_BYTES)
