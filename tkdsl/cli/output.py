"""Writes a command's result, to a file or to standard output."""

from __future__ import annotations

import sys
from pathlib import Path

from tkdsl.cli.target import Target
from tkdsl.errors import ArgumentError
from tkdsl.saving import save_file

STANDARD_OUTPUT = "-"


def refuse_own_source(destination: str | None, target: Target) -> None:
    if destination and Path(destination).resolve() == Path(target.module.__file__ or "").resolve():
        raise ArgumentError(f"{destination} is the kernel's own source", hint="choose another file with `-o`")


def write_output(destination: str, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content  # for odd paths
    if destination == STANDARD_OUTPUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
    else:
        save_file(destination, data, "choose another file with `-o`, in a folder that exists and has room")
