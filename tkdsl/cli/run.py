"""Run a kernel once, on .npy files or random inputs, and describe or save what it returns and writes."""

from __future__ import annotations

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np

from tkdsl.cli.calls import CommandCall, spell_argument
from tkdsl.cli.options import add_call_arguments
from tkdsl.cli.output import STANDARD_OUTPUT, refuse_own_source, write_output
from tkdsl.cli.target import load_target
from tkdsl.errors import ArgumentError
from tkdsl.runtime.backends import default_name


def configure(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="save one array as .npy, or any number as .npz")


def run(options: argparse.Namespace) -> None:
    target = load_target(options)
    refuse_own_source(options.output, target)
    call = CommandCall(target, options, options.backend or default_name(on_device=False))
    if options.output:
        _check_destination(options.output, call.count_outputs())
    returned = call()
    if isinstance(returned, tuple):
        outputs = {f"result{i}": _on_host(array) for i, array in enumerate(returned)}
    else:
        outputs = {} if returned is None else {"result": _on_host(returned)}
    outputs |= {name: _on_host(array) for name, array in call.written().items()}
    if options.output != STANDARD_OUTPUT:
        print(call)
        for name, array in outputs.items():
            print(f"{name}: {spell_argument(array)}{_statistics(array)}")
    if options.output:
        write_output(options.output, _saved(outputs, options.output))


def _suffix(path: str) -> str:
    return Path(path).suffix.lower()


def _check_destination(path: str, arrays: int) -> None:
    if _suffix(path) not in ("", ".npy", ".npz"):
        hint = "name a .npy or .npz file; `numpy.load` reads it, and `numpy.savetxt` writes text"
        raise ArgumentError(f"cannot save arrays as {_suffix(path)}, as {path} asks", hint=hint)
    if arrays != 1 and _suffix(path) != ".npz":
        raise ArgumentError(f"there are {arrays} arrays to save, and {path} can hold one", hint="name a .npz file")


def _on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def _statistics(array: Any) -> str:
    if not array.size:
        return ""
    if array.dtype.kind == "c":
        return f"  magnitudes:{_statistics(np.abs(array))}"
    numbers = array.astype(np.float32) if array.dtype.itemsize < 4 else array
    with np.errstate(all="ignore"):
        return f"  min {numbers.min():.6g}  mean {numbers.mean(dtype=np.float64):.6g}  max {numbers.max():.6g}"


def _saved(outputs: dict[str, Any], path: str) -> bytes:
    file = io.BytesIO()
    # NumPy would write a name for e5m2 that it cannot read back.
    outputs = {name: x.view("V1") if "float8" in x.dtype.name else x for name, x in outputs.items()}
    if _suffix(path) == ".npz":
        np.savez(file, **outputs)
    else:
        np.save(file, *outputs.values())
    return file.getvalue()
