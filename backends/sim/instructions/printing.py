"""The functions that the driver provides to kernels: printf and failed assertions."""

from __future__ import annotations

import re
import struct

from tkdsl.errors import BackendError

from ..lanes import Lanes
from ..machine import Step, Warpgroup
from ..memory import Access
from ..operands import Instruction
from ..spaces import each_thread, read_bytes
from ..syntax import Variable
from ..values import round_up

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(h{0,2}|l{0,2}|z)([%cdiouxXeEfFgGsp])")


def call_builtin(ins: Instruction, name: str, arguments: list[Variable]) -> Step:
    if name not in ("vprintf", "__assertfail") or len(arguments) < 2:
        raise BackendError(f"the function {name} is not defined in this PTX")
    offsets, line = [ins.symbols.fixed_address(variable) for variable in arguments[:2]], ins.line

    def step(group: Warpgroup, lanes: Lanes) -> None:
        for thread, access in each_thread(Access(group, lanes, line)):
            text, values = (int.from_bytes(group.local.frames[thread, at : at + 8], "little") for at in offsets)
            if name == "__assertfail":
                raise BackendError(f"{access.thread(0)} fails the assertion {_string(access, text)}")
            print(_formatted(access, _string(access, text), values), end="")

    return step


def _string(access: Access, address: int) -> str:
    text = b""
    while (character := read_bytes(access, address + len(text), 1)) != b"\0":
        text += character
    return text.decode(errors="replace")


def _formatted(access: Access, template: str, address: int) -> str:
    def convert(match: re.Match[str]) -> str:
        nonlocal address
        flags, length, kind = match.groups()
        if kind == "%":
            return "%"
        code = "q" if length in ("l", "ll", "z") or kind in "sp" else "i"
        code = "d" if kind in "eEfFgG" else code if kind in "cdi" else code.upper()
        size = struct.calcsize(code)
        address = round_up(address, size) + size
        [value] = struct.unpack(code, read_bytes(access, address - size, size))
        spec = "%#x" if kind == "p" else f"%{flags}{kind}"
        return str(spec % (_string(access, value) if kind == "s" else value))

    return _CONVERSION.sub(convert, template)
