"""Matrix descriptors: where an operand of wgmma or tcgen05 lies in shared memory."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tkdsl.errors import BackendError

from ..memory.shared_memory import CHUNK, SharedMemory, swizzle_chunks
from ..ptx.types import DTYPES, U64, Array
from . import fragments

_SWIZZLE_BYTES = (0, 128, 64, 32)


class Operand(NamedTuple):
    extent: int  # rows of A, or columns of B
    depth_bytes: int  # along k
    type: str = "b8"
    is_mn_major: bool = False


def locate_operand(shared: SharedMemory, descriptor: int, operand: Operand, what: str) -> Array:
    """Its 16-byte chunks, in the order [extent][k] if it is K-major, and otherwise [k][extent]."""
    chunks, lowest, highest = _chunks(descriptor, operand)
    shared.chunks(lowest * CHUNK, (highest + 1 - lowest) * CHUNK, CHUNK, what)
    return chunks


def operand_matrix(contents: Array, operand: Operand) -> Array:
    """The numbers in those chunks, as [extent][k]."""
    if operand.type == "e2m1":  # padded: sixteen of them fill the first half of a chunk
        elements = fragments.numbers(contents.view(U64)[::2].copy(), "e2m1x2")
    else:
        elements = fragments.numbers(contents, operand.type)
    return elements.reshape(-1, operand.extent).T if operand.is_mn_major else elements.reshape(operand.extent, -1)


@lru_cache(maxsize=4096)
def _chunks(descriptor: int, operand: Operand) -> tuple[Array, int, int]:
    """With the lowest and the highest."""
    # The fields count chunks, not bytes.
    start, leading, stride = (descriptor >> shift & 0x3FFF for shift in (0, 16, 32))
    span, size = _SWIZZLE_BYTES[descriptor >> 62], DTYPES[operand.type].itemsize
    if span and descriptor >> 49 & 7:
        raise BackendError("a swizzled matrix descriptor with a base offset is not simulated")
    if operand.is_mn_major:
        row, along = np.ogrid[: operand.depth_bytes // size, : operand.extent * size // CHUNK]
    elif 0 < span < operand.depth_bytes:
        raise BackendError(
            f"a K-major operand of {operand.depth_bytes} bytes a row, swizzled by {span}, is not simulated"
        )
    else:
        row, along = np.ogrid[: operand.extent, : operand.depth_bytes // CHUNK]

    # Eight rows, each `width` chunks long or else one, lie together. The two offsets step between such blocks.
    if width := span // CHUNK:
        offsets = row // 8 * stride + row % 8 * width + along // width * leading + along % width
    else:
        between_rows, between_columns = (leading, stride) if operand.is_mn_major else (stride, leading)
        offsets = row // 8 * between_rows + row % 8 + along * between_columns
    chunks = swizzle_chunks(start + offsets, span).ravel()
    return chunks, int(chunks.min()), int(chunks.max())
