"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from tkdsl.errors import ArgumentError

_ELSEWHERE = "choose another file, in a folder that exists and has room"


def save_file(destination: str | os.PathLike[str], data: bytes, hint: str = _ELSEWHERE) -> None:
    path = Path(destination)
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced by a file
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as fault:
        raise ArgumentError(f"cannot write {os.fspath(destination)}: {fault.strerror}", hint=hint) from None


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".tkdsl-{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
