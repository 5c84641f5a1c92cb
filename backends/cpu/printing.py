"""Where compiled code sends what it prints: a piece at a time, and from here to `sys.stdout` in whole lines."""

from __future__ import annotations

import ctypes
import threading

import numpy as np

from tkdsl.ir.dtypes import DTYPES
from tkdsl.ir.printing import shown

PRINT = "tkdsl_print"  # takes bytes, their count, and what they are: a number's place in `DTYPES`, or one of these
TEXT, FLUSH = -1, -2


class _Line(threading.local):
    def __init__(self) -> None:
        self.pieces: list[str] = []


_line = _Line()
faults: dict[int, BaseException] = {}  # by thread: what printing raised, which cannot pass through compiled code


def raise_fault() -> None:
    if fault := faults.pop(threading.get_ident(), None):
        raise fault


def _receive(address: int, count: int, kind: int) -> None:
    try:
        if threading.get_ident() not in faults:
            _add(ctypes.string_at(address, count), kind)
    except BaseException as fault:
        faults[threading.get_ident()], _line.pieces = fault, []


def _add(content: bytes, kind: int) -> None:
    if kind in (TEXT, FLUSH):
        piece = content.decode(errors="surrogatepass")
    else:
        piece = shown(np.frombuffer(content, DTYPES[kind].dtype)[0], DTYPES[kind])
    _line.pieces.append(piece)
    if kind == FLUSH or piece.endswith("\n"):
        text, _line.pieces = "".join(_line.pieces), []
        print(text, end="")


_callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(_receive)
PRINT_ADDRESS = ctypes.cast(_callback, ctypes.c_void_p).value
