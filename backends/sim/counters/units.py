"""The execution unit of an SM that runs each instruction."""

from __future__ import annotations

from functools import cache

from ..floats import is_float
from ..ptx.opcodes import Opcode

_BY_MNEMONIC = {
    mnemonic: unit
    for unit, mnemonics in {
        "tensor": "mma",
        "special": "ex2 lg2 sin cos tanh rcp sqrt rsqrt",
        "convert": "cvt",
        "move": "mov cvta",
        "shared": "ldmatrix stmatrix",
        "warp": "shfl vote elect redux match activemask movmatrix",
        "sync": "bar barrier mbarrier fence membar setmaxnreg",
        "control": "bra brx call ret exit trap nanosleep griddepcontrol prefetch prefetchu createpolicy",
    }.items()
    for mnemonic in mnemonics.split()
}
# What an instruction takes to simulate, where that is far more than the one step of arithmetic.
STEPS = {**dict.fromkeys(("tensor", "shared", "tmem", "warp", "sync"), 16), "global": 64, "tma": 64}


@cache
def unit_of(op: Opcode) -> str:
    if op.name == "wgmma":
        return "tensor" if "mma_async" in op else "sync"
    if op.name == "tcgen05":
        return "tensor" if "mma" in op else "tmem" if op.choice(("ld", "st", "cp")) else "sync"
    if op.name == "cp":
        return "sync" if "global" not in op else "tma" if "bulk" in op else "global"
    if op.name in ("ld", "ldu", "st", "atom", "red"):
        space = op.space.partition("::")[0]
        return {"generic": "global", "param": "move", "const": "move"}.get(space, space)
    return _BY_MNEMONIC.get(op.name, "float" if any(map(is_float, op.types)) else "integer")
