"""The ops that part a complex number, and that make one. No compiled back end meets them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import DType, complex64, float32
from tkdsl.ir.ops import ARRAY_ONLY, OPS, OpDef

PARTS = ("real", "imag")


def part_of(builder: Builder, z: Value, name: str) -> Value:
    """The part that `name` says, with the shape of `z`."""
    if op := z.made_by("arrange"):
        return builder.arrange(part_of(builder, op.operands[0], name), op["axes"], z.shape)
    if op := z.made_by("complex"):
        part = op.operands[PARTS.index(name)]
        return part if part.rank == z.rank else builder.full(z.shape, part)
    return builder.elementwise(name, z, dtype=float32)


def from_parts(builder: Builder, real: Value, imag: Value) -> Value:
    return builder.elementwise("complex", real, imag, dtype=complex64)


def _complex(real: Any, imag: Any) -> Any:
    """Not `real + 1j * imag`, which would turn an infinity into a NaN."""
    z = np.empty(np.broadcast(real, imag).shape, np.complex64)
    z.real, z.imag = real, imag
    return z


def _definition(dtypes: list[DType], numpy: Any) -> OpDef:
    return OpDef(
        lambda op: [value.dtype for value in (*op.operands, op.result)] == dtypes,
        meaning=lambda op, _, *operands: np.asarray(numpy(*operands)),
        axes=lambda op: [tuple(range(operand.rank)) for operand in op.operands],
        stages=ARRAY_ONLY,
        elementwise=True,
    )


OPS["real"] = _definition([complex64, float32], np.real)
OPS["imag"] = _definition([complex64, float32], np.imag)
OPS["complex"] = _definition([float32, float32, complex64], _complex)
