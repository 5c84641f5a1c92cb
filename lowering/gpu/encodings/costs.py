"""What the scheduler has to know of a matmul with encoded operands, whose shapes are still the dense ones."""

from __future__ import annotations

import math

from tkdsl.ir.core import Op, Value
from tkdsl.ir.encodings import Encoding
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.sizes import round_up

METADATA_DEPTH = 64  # the elements along K whose positions fill one register in each thread
METADATA_INSTRUCTIONS = 12  # to load, pad and check that register
WIDENING_INSTRUCTIONS = 7  # to load four fp4 values, and make them fp8


def encodings_of(dot: Op) -> tuple[Encoding | None, Encoding | None]:
    found: tuple[Encoding | None, Encoding | None] = dot.attributes.get("encodings", (None, None))
    return found


def encoding_of(tile: Value) -> Encoding | None:
    return tile.producer.attributes.get("encoding") if tile.producer else None


def sparse_side(dot: Op) -> int | None:
    return next((side for side, x in enumerate(encodings_of(dot)) if x and x.is_sparse), None)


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


def window_bytes(columns: int, alignment: int) -> int:
    """The whole vectors that hold this many bytes, if those start at a multiple of `alignment`."""
    return round_up(columns + VECTOR_BYTES - math.gcd(alignment, VECTOR_BYTES), VECTOR_BYTES)
