"""Compile a kernel to CUDA C with a C launcher, or to PTX, a cubin, machine code or IR. No GPU is needed."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tkdsl.cli.options import add_gpu_arguments, add_target_arguments
from tkdsl.cli.output import STANDARD_OUTPUT, refuse_own_source, write_output
from tkdsl.cli.target import load_target
from tkdsl.errors import ArgumentError

# Of `Built`, by format.
_ATTRIBUTES = {"cu": "source", "h": "header", "ptx": "ptx", "cubin": "cubin", "sass": "sass", "ir": "ir"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_gpu_arguments(parser)
    parser.add_argument("--emit", choices=list(_ATTRIBUTES), help="the format (default: that of OUT, or else cu)")
    parser.add_argument("-o", "--output", metavar="OUT", help="a file, or - for standard output (default: NAME.FORMAT)")
    parser.add_argument(
        "--header",
        nargs="?",
        const="",
        metavar="H",
        help="also write the launcher's declarations (default: OUT, as .h)",
    )
    parser.add_argument("--name", help="what the C functions' names start with (default: the kernel's name)")


def run(options: argparse.Namespace) -> None:
    suffix = Path(options.output or "").suffix.removeprefix(".")
    form = options.emit or (suffix if suffix in _ATTRIBUTES else "cu")
    target = load_target(options)
    name = options.name or target.kernel.__name__
    destinations = {form: options.output or f"{name}.{form}"}
    if options.header is not None:
        destinations["h"] = _header_beside(destinations[form], form, options.header, name)
    for destination in destinations.values():
        refuse_own_source(destination, target)
    built = target.kernel.compile(target.signature, options.arch, target.constants, options.schedule)
    built = built if options.name is None else built.named(options.name)
    contents = {destination: getattr(built, _ATTRIBUTES[form]) for form, destination in destinations.items()}
    for destination, content in contents.items():
        write_output(destination, content)
        if destination != STANDARD_OUTPUT:
            print(f"wrote {destination}", file=sys.stderr)


def _header_beside(destination: str, form: str, chosen: str, name: str) -> str:
    if form != "cu":
        message = f"`--header` declares the launcher of a .cu file, and the format here is `{form}`"
        raise ArgumentError(message, hint="leave out one of the two; `--emit h` writes the header alone")
    path = Path(name if destination == STANDARD_OUTPUT else destination)
    header = chosen or str(path.parent / f"{path.stem}.h")
    if Path(header).resolve() == Path(destination).resolve():
        raise ArgumentError(f"both the source and the header would go to {header}", hint="name another with `--header`")
    return header
