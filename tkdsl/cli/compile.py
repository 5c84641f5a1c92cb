"""Compile a kernel to CUDA C, PTX, a cubin, machine code or IR. No GPU is needed."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tkdsl.cli.output import STANDARD_OUTPUT, write_output
from tkdsl.cli.target import add_gpu_arguments, add_target_arguments, load_target
from tkdsl.errors import ArgumentError

_ATTRIBUTES = {"cu": "source", "ptx": "ptx", "cubin": "cubin", "sass": "sass", "ir": "ir"}  # of `Built`, by format


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_gpu_arguments(parser)
    parser.add_argument("--emit", choices=list(_ATTRIBUTES), help="the format (default: that of OUT, or else cu)")
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="a file, or - for standard output (default: KERNEL.FORMAT)"
    )


def run(options: argparse.Namespace) -> None:
    suffix = Path(options.output or "").suffix.removeprefix(".")
    form = options.emit or (suffix if suffix in _ATTRIBUTES else "cu")
    target = load_target(options)
    destination = options.output or f"{target.kernel.__name__}.{form}"
    if Path(destination).resolve() == Path(target.module.__file__ or "").resolve():
        raise ArgumentError(f"{destination} is the kernel's own source", hint="choose another file with `-o`")
    built = target.kernel.compile(target.signature, options.arch, target.constants, options.schedule)
    write_output(destination, getattr(built, _ATTRIBUTES[form]))
    if destination != STANDARD_OUTPUT:
        print(f"wrote {destination}", file=sys.stderr)
