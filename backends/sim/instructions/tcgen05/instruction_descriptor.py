"""The 32-bit descriptor that gives a tcgen05.mma its shape and types."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tkdsl.errors import BackendError

_FP8 = {0: "e4m3", 1: "e5m2"}
# By kind and code, the element types that calibration covers. fp4 is padded to a byte as e2m1, and packed as e2m1x2.
OPERAND_TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": _FP8,
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": {**_FP8, 5: "e2m1"},
    "mxf4": {1: "e2m1x2"},
    "mxf4nvf4": {1: "e2m1x2"},
}
_SUM_TYPES = {"f16": {0: "f16", 1: "f32"}, "tf32": {1: "f32"}, "f8f6f4": {1: "f32"}, "i8": {2: "s32"}}


class Form(NamedTuple):
    """What the instruction's spelling says."""

    kind: str
    blocks: int
    is_sparse: bool
    a_in_tensor_memory: bool
    scales_per_row: int  # none without block scaling


class Mma(NamedTuple):
    rows: int
    columns: int
    d_type: str
    a_type: str
    b_type: str
    a_is_mn_major: bool
    b_is_mn_major: bool
    negates: bool
    sparsity_selector: int
    scale_type: str
    a_scale_byte: int
    b_scale_byte: int


@lru_cache(maxsize=256)
def decode_descriptor(descriptor: int, form: Form) -> Mma:
    def field(first: int, bits: int = 1) -> int:
        return descriptor >> first & (1 << bits) - 1

    def named(what: str, names: dict[int, str], code: int) -> str:
        if code not in names:
            raise BackendError(f"{subject} gives {what} the type {code}, which is not simulated for kind::{form.kind}")
        return names[code]

    subject, is_scaled = f"the instruction descriptor {descriptor:#010x}", form.scales_per_row > 0
    mma = Mma(
        rows=16 * field(24, 5),
        columns=8 * field(17, 6),
        d_type="f32" if is_scaled else named("D", _SUM_TYPES[form.kind], field(4, 2)),
        a_type=named("A", OPERAND_TYPES[form.kind], field(7, 3)),
        b_type=named("B", OPERAND_TYPES[form.kind], field(10, 3)),
        a_is_mn_major=bool(field(15)),
        b_is_mn_major=bool(field(16)),
        negates=field(13) != field(14),
        sparsity_selector=field(0, 2),
        scale_type="ue8m0" if field(23) else "ue4m3",
        a_scale_byte=field(29, 2),
        b_scale_byte=field(4, 2),
    )
    unused_bits = (3, 6, 31) if is_scaled else (3, 6, 23, 29, 30, 31)
    rules = {
        "its sparsity bit must agree with .sp": field(2) == form.is_sparse,
        "it sets a bit that is reserved, or saturates or shifts": not any(map(field, unused_bits)),
        "integers cannot be negated": form.kind != "i8" or not field(13, 2),
        **_shape_rules(mma, form),
        **_operand_rules(mma, form),
    }
    for rule, holds in rules.items():
        if not holds:
            raise BackendError(f"{subject}, for M = {mma.rows} and N = {mma.columns}, is refused: {rule}")
    return mma


def _shape_rules(mma: Mma, form: Form) -> dict[str, bool]:
    is_paired = form.blocks == 2
    rows, columns = mma.rows / form.blocks, mma.columns / form.blocks  # of A and of B, in each block
    has_transposed_bytes = form.kind not in ("f16", "tf32") and mma.b_is_mn_major
    step = 16 if has_transposed_bytes or (form.kind == "i8" and (columns > 32 or is_paired)) else 8
    needs_all_lanes = form.scales_per_row or form.is_sparse or (is_paired and form.a_in_tensor_memory)
    return {
        f"M must be {64 * form.blocks} or {128 * form.blocks}": rows in (64, 128),
        f"N must be a multiple of {step * form.blocks}, up to 256": 0 < mma.columns <= 256 and columns % step == 0,
        f"this form is simulated only with M = {128 * form.blocks}": rows == 128 or not needs_all_lanes,
    }


def _operand_rules(mma: Mma, form: Form) -> dict[str, bool]:
    transposed = {name for name, is_so in ((mma.a_type, mma.a_is_mn_major), (mma.b_type, mma.b_is_mn_major)) if is_so}
    last_selector = 1 if form.is_sparse and form.kind == "f16" else 0
    rules = {
        "A and B must have the same 16-bit type": form.kind != "f16" or mma.a_type == mma.b_type,
        "only f16 operands have f16 sums": mma.d_type != "f16" or mma.a_type == "f16",
        "sparse MMAs with f16 sums are not simulated": mma.d_type != "f16" or not form.is_sparse,
        "A in tensor memory cannot be MN-major": not (form.a_in_tensor_memory and mma.a_is_mn_major),
        "MN-major tf32 and fp4 are not simulated": transposed.isdisjoint(("tf32", "e2m1", "e2m1x2")),
        "the sparsity selector must be 0, or 1 for 16-bit types": mma.sparsity_selector <= last_selector,
    }
    if scales := form.scales_per_row:
        rules["scales for 32 elements are ue8m0, and those for 16 ue4m3"] = (mma.scale_type == "ue4m3") == (scales == 4)
        rules[f"scales must start on a multiple of {scales} bytes"] = not (mma.a_scale_byte | mma.b_scale_byte) % scales
    return rules
