"""Run a kernel once, on .npy files or random inputs, and describe or save what it returns and writes."""

from __future__ import annotations

import argparse
import io
from typing import Any

import numpy as np

from tkdsl.cli.inputs import add_call_arguments, bind_backend, describe, for_backend, make_inputs
from tkdsl.cli.output import STANDARD_OUTPUT, refuse_own_source, write_output
from tkdsl.cli.target import load_target
from tkdsl.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="save one array as .npy, or any number as .npz")


def run(options: argparse.Namespace) -> None:
    target = load_target(options)
    refuse_own_source(options.output, target)
    backend, kernel = bind_backend(target, options)
    inputs = make_inputs(target, options.inputs, options.seed)
    before = {name: _fingerprint(item) for name, item in inputs.items() if isinstance(item, np.ndarray)}
    arguments = for_backend(inputs, backend)
    returned = kernel(*arguments, **target.constants)
    if isinstance(returned, tuple):
        outputs = {f"result{i}": _on_host(array) for i, array in enumerate(returned)}
    else:
        outputs = {} if returned is None else {"result": _on_host(returned)}
    after = {name: _on_host(item) for name, item in zip(inputs, arguments) if name in before}
    outputs |= {name: array for name, array in after.items() if _fingerprint(array) != before[name]}
    if options.output != STANDARD_OUTPUT:
        listed = ", ".join(f"{name}: {describe(item)}" for name, item in inputs.items())
        print(f"{target.kernel.__name__}({listed}) on {backend}")
        for name, array in outputs.items():
            print(f"{name}: {describe(array)}{_statistics(array)}")
    if options.output:
        write_output(options.output, _saved(outputs, options.output))


def _on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def _fingerprint(array: Any) -> int:
    return hash(array.tobytes("A"))


def _statistics(array: Any) -> str:
    if not array.size:
        return ""
    numbers = array.astype(np.float32) if array.dtype.itemsize < 4 else array
    with np.errstate(all="ignore"):
        return f"  min {numbers.min():.6g}  mean {numbers.mean(dtype=np.float64):.6g}  max {numbers.max():.6g}"


def _saved(outputs: dict[str, Any], path: str) -> bytes:
    file = io.BytesIO()
    # NumPy would write a name for e5m2 that it cannot read back.
    outputs = {name: x.view("V1") if "float8" in x.dtype.name else x for name, x in outputs.items()}
    if path.endswith(".npz"):
        np.savez(file, **outputs)
    elif len(outputs) == 1:
        np.save(file, *outputs.values())
    else:
        raise ArgumentError(
            f"there are {len(outputs)} arrays to save, and {path} can hold one", hint="name a .npz file"
        )
    return file.getvalue()
