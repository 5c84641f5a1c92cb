"""Writes a command's result, to a file or to standard output."""

from __future__ import annotations

import sys

from tkdsl.saving import save_file

STANDARD_OUTPUT = "-"


def write_output(destination: str, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if destination == STANDARD_OUTPUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
    else:
        save_file(destination, data)
