"""The arguments of `tkdsl run`, `bench` and `tune`: from `.npy` files and literals, or at random from the signature."""

from __future__ import annotations

import ast
import inspect
from typing import Any

import numpy as np

from tkdsl.cli.target import Target
from tkdsl.errors import ArgumentError
from tkdsl.ir.dtypes import DType, Kind, bfloat16, convert

DEFAULT_SIZE = 256  # for a name that the signature gives no value
RANDOM_INTEGERS = 8  # they lie below this, but for bytes, which may hold packed numbers
PLAIN_GUESS = 2  # of those that `tk.testing` makes at an index, the one that spans just its axis


def make_inputs(target: Target, texts: list[str], seed: int) -> dict[str, Any]:
    """An argument for each run-time parameter that needs one, in order."""
    parameters = target.kernel._parameters
    names = [parameter.name for parameter in parameters]
    given = _read_all(texts, names)
    is_complete = all(p.name in given or p.default is not p.empty for p in parameters)
    if not (is_complete and (given or target.signature is None)):
        if target.signature is None:
            hint = f"give an input for each of {', '.join(names)}, or a signature with `--sig`"
            raise ArgumentError(f"`{target.kernel.__name__}` has no example to make inputs from", hint=hint)
        given = _complete(given, target, parameters, seed)
    given = {name: _typed(item, names.index(name), target) for name, item in given.items()}
    return {parameter.name: given.get(parameter.name, parameter.default) for parameter in parameters}


def _read_all(texts: list[str], names: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for position, text in enumerate(texts):
        name, equals, rest = text.partition("=")
        if not (equals and name.isidentifier()):
            name, rest = names[position] if position < len(names) else "", text
        if name not in names or name in given:
            hint = f"give each of {', '.join(names) or 'no parameters'} at most once; set constants with `-D`"
            raise ArgumentError(f"the input `{text}` has no parameter to go to", hint=hint)
        given[name] = _read(rest)
    return given


def _read(text: str) -> Any:
    if text in ("inf", "-inf", "nan"):  # which Python has no literals for
        return float(text)
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _read_array(text)
    return literal if literal is None or isinstance(literal, int | float) else _read_array(text)


def _read_array(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as fault:
        reason = fault.strerror if isinstance(fault, OSError) else fault
        hint = "an input is a file from `numpy.save`, a number, or None"
        raise ArgumentError(f"cannot read {path}: {reason}", hint=hint) from None


def _typed(item: Any, position: int, target: Target) -> Any:
    """A .npy file has no name for bfloat16 or fp8, and holds them as raw bytes; the signature says which fp8."""
    from tkdsl.runtime.signature import parse_signature

    if not isinstance(item, np.ndarray) or item.dtype not in ("V1", "V2", "u1"):
        return item
    entries = parse_signature(target.signature or "").entries[position : position + 1]
    if entries and (dtype := entries[0].dtype) and dtype.is_float8 and item.itemsize == 1:
        return item.view(dtype.dtype)
    if item.dtype == "V1":
        hint = "give a signature with `--sig` that says whether it is e4m3 or e5m2"
        raise ArgumentError(f"input {position + 1} holds raw bytes, as `numpy.save` writes fp8", hint=hint)
    return item.view(bfloat16.dtype) if item.dtype == "V2" else item


def _complete(given: dict[str, Any], target: Target, parameters: list[inspect.Parameter], seed: int) -> dict[str, Any]:
    """The arrays that were given decide the sizes that they share with the others."""
    from tkdsl.runtime.signature import formals_of, parse_signature

    formals_of(text := target.signature or "", parameters)  # refuses a signature that does not fit
    signature, generator = parse_signature(text), np.random.default_rng(seed)
    entries = {parameter.name: entry for parameter, entry in zip(parameters, signature.entries)}
    sizes: dict[Any, int] = dict(signature.tuned)
    for name in given.keys() & entries.keys():
        sizes.update(zip(entries[name].shape or (), np.shape(given[name])))
    made: dict[str, Any] = {}
    for name, entry in entries.items():
        if name in given or entry.dtype is None:
            made[name] = given.get(name)
            continue
        shape = [sizes.get(size, size if isinstance(size, int) else DEFAULT_SIZE) for size in entry.shape or ()]
        array = convert(_random(generator, entry.dtype, shape), entry.dtype)
        array = np.ascontiguousarray(array.mT).mT if entry.order == "t" else array
        made[name] = array[()] if entry.shape is None else array
    if any(entry.dtype and entry.dtype.kind is Kind.INTEGER and name not in given for name, entry in entries.items()):
        made |= _indices(target, sizes, seed)
    return made | given


def _indices(target: Target, sizes: dict[Any, int], seed: int) -> dict[str, Any]:
    """Valid values for the integers that the kernel indexes or loops with."""
    from tkdsl.testing.cases import Case
    from tkdsl.testing.subject import Subject

    subject = Subject(target.kernel, target.signature, target.constants)
    case = Case({name: sizes.get(name, DEFAULT_SIZE) for name in subject.sizer.symbols}, seed=seed)
    return {name: subject.argument(name, case, PLAIN_GUESS) for name in subject.roles if name in subject.entries}


def _random(generator: np.random.Generator, dtype: DType, shape: list[int]) -> Any:
    """A float scalar is positive, as scales and epsilons are."""
    try:
        if dtype.kind is Kind.COMPLEX:
            return generator.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]
        if dtype.is_float:
            return generator.standard_normal(shape, np.float32) if shape else generator.random()
        limit = 2 if dtype.kind is Kind.BOOL else 256 if dtype.itemsize == 1 and shape else RANDOM_INTEGERS
        return generator.integers(limit, size=shape, dtype=np.uint8)
    except ValueError as fault:  # too large even to ask for
        raise MemoryError(str(fault)) from None
