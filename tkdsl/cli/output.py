"""Writes a command's result, whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from tkdsl.errors import ArgumentError

STANDARD_OUTPUT = "-"


def write_output(destination: str, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if destination == STANDARD_OUTPUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        return
    path = Path(destination)
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced by a file
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as fault:
        hint = "choose another file with `-o`, in a folder that exists"
        raise ArgumentError(f"cannot write {destination}: {fault.strerror}", hint=hint) from None


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".tkdsl-{os.getpid()}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
