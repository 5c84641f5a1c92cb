"""Check a launch's arguments against the kernel's parameters, and map them into global memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tkdsl.errors import ArgumentError

from .memory.global_memory import GlobalMemory
from .memory.tensor_map import ENCODED_BYTES, MappedTensor, TensorMap
from .ptx.program import Program
from .ptx.syntax import Variable
from .ptx.types import Array


@dataclass(frozen=True)
class Struct:
    """A structure that is passed by value. The address of each of `pointers` replaces the 8 bytes at its offset."""

    contents: bytes
    pointers: Mapping[int, Array]


Argument = Array | np.generic | TensorMap | Struct | None


def map_arguments(program: Program, args: Sequence[Argument], memory: GlobalMemory) -> dict[bytes, MappedTensor]:
    """Map the parameters, the kernel's tables and the arrays. Give the tensor maps, by their encoded bytes."""
    parameters, symbols = program.entry.parameters, program.symbols
    if len(args) != len(parameters):
        raise ArgumentError(f"{program.entry.name} takes {len(parameters)} arguments, but {len(args)} were given")

    # Parameters and tables come first, at the addresses that decoding gave them.
    parameter_bytes = memory.add_copy("the parameters", bytes(symbols.parameter_bytes), writable=False)
    constants = memory.add_copy("constant memory", bytes(symbols.constant_bytes), writable=False)
    for table, contents in zip(symbols.tables, program.table_contents):
        if table.space == "global":
            memory.add_copy(table.name, contents, writable=True)
        else:
            constants[symbols.fixed_address(table) :][: len(contents)] = np.frombuffer(contents, np.uint8)
    named = {_name(position): arg for position, arg in enumerate(args)}
    for (name, arg), parameter in zip(named.items(), parameters):
        _check_argument(name, arg, parameter)
    structs = [(name, arg) for name, arg in named.items() if isinstance(arg, Struct)]
    inner = {_field(name, offset): array for name, arg in structs for offset, array in arg.pointers.items()}
    memory.add_arguments({_name(position): array for position, array in _arrays(args).items()} | inner)

    tensor_maps = {}
    for (name, arg), parameter in zip(named.items(), parameters):
        if isinstance(arg, TensorMap):
            encoded = f"the tensor map in {name}".encode().ljust(ENCODED_BYTES)
            tensor_maps[encoded] = MappedTensor(arg, memory.region_of[name])
        elif isinstance(arg, np.generic):
            encoded = arg.tobytes()
        elif isinstance(arg, Struct):
            patched = bytearray(arg.contents)
            for at, array in arg.pointers.items():
                patched[at : at + 8] = memory.address_of(_field(name, at), array).to_bytes(8, "little")
            encoded = bytes(patched)
        else:
            encoded = (0 if arg is None else memory.address_of(name, arg)).to_bytes(8, "little")
        offset = symbols.parameter_offsets[parameter]
        parameter_bytes[offset : offset + len(encoded)] = list(encoded)
    return tensor_maps


def array_regions(args: Sequence[Argument], memory: GlobalMemory) -> dict[int, tuple[Array, int]]:
    """By position, each array that has been mapped, and the number of its region."""
    return {position: (array, memory.region_of[_name(position)].number) for position, array in _arrays(args).items()}


def _arrays(args: Sequence[Argument]) -> dict[int, Array]:
    """By position, the arrays that are passed by pointer or by tensor map."""
    unwrapped = (arg.array if isinstance(arg, TensorMap) else arg for arg in args)
    return {position: arg for position, arg in enumerate(unwrapped) if isinstance(arg, np.ndarray)}


def _name(position: int) -> str:
    return f"argument {position}"


def _field(name: str, offset: int) -> str:
    return f"the array at byte {offset} of {name}"


def _check_argument(name: str, arg: object, parameter: Variable) -> None:
    is_float = parameter.type in ("f32", "f64")
    if isinstance(arg, TensorMap):
        given, fits = "a tensor map", parameter.size == ENCODED_BYTES and parameter.alignment >= 64
    elif isinstance(arg, Struct):
        given, fits = f"a structure of {len(arg.contents)} bytes", len(arg.contents) == parameter.size
    elif isinstance(arg, np.generic):
        # Halves and structures travel as integers or bytes, but a wider float never does.
        mistyped = arg.dtype.kind != "f" if is_float else arg.dtype in ("f4", "f8") and parameter.type[0] != "b"
        given, fits = f"a {arg.dtype} scalar", arg.nbytes == parameter.size and not mistyped
    elif arg is None or (isinstance(arg, np.ndarray) and not arg.dtype.hasobject):
        given, fits = "a pointer", parameter.size == 8 and not is_float
    else:
        raise ArgumentError(
            f"{name} is a {type(arg).__name__}, which a kernel cannot take",
            hint="pass a NumPy array of numbers, a NumPy scalar such as np.int32(1), None or a sim.TensorMap",
        )
    if not fits:
        declared = f".{parameter.type}" + (f"[{parameter.count}]" if parameter.count > 1 else "")
        raise ArgumentError(
            f"{name} is {given}, but the parameter {parameter.name} is {declared}, aligned to {parameter.alignment}"
        )
