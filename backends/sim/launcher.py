"""Check a launch as the driver would, lay out its arguments, and run its clusters one after another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tkdsl.errors import ArgumentError

from . import scheduler
from .lanes import WARP
from .machine import Cluster, Extent, Launch
from .memory import GlobalMemory
from .program import Program, load_program
from .syntax import Variable
from .tensor_map import ENCODED_BYTES, TensorMap
from .values import Array, round_up

Argument = Array | np.generic | TensorMap | None

_REGISTERS_PER_BLOCK = 65536
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


def launch(
    ptx: str,
    entry: str,
    grid: Sequence[int] = (1, 1, 1),
    block: Sequence[int] = (1, 1, 1),
    args: Sequence[Argument] = (),
    shared_bytes: int = 0,
    cluster: Sequence[int] | None = None,
    *,
    registers: int | None = None,
    max_steps: int = 5_000_000,
) -> None:
    """Run the kernel `entry` of `ptx`, writing its arrays in place.

    Each of `args` is a NumPy array (a pointer to its first element), a NumPy scalar, None (a null pointer) or a
    `TensorMap`. `grid` counts blocks, and `shared_bytes` is dynamic shared memory. `cluster` defaults to the size
    that the kernel declares. `registers` is the count that ptxas reports, which sizes the pool for setmaxnreg;
    it defaults to what the launch bounds allow. `max_steps` limits the instructions that one cluster's warpgroups run.
    """
    program = load_program(ptx, entry)
    grid = _extent("grid", grid, (2**31 - 1, 65535, 65535))
    block = _block_size(program, block)
    cluster = _cluster_size(program, cluster, grid)
    _check_shared(program, shared_bytes)
    entry_registers = _entry_registers(program, registers, math.prod(block))
    plan = Launch(program, grid, block, cluster, shared_bytes, entry_registers, *_map_arguments(program, args))
    with np.errstate(all="ignore"):
        for x, y, z in _indices(grid, cluster):
            members = [(x + i, y + j, z + k) for i, j, k in _indices(cluster, (1, 1, 1))]
            scheduler.run(Cluster(plan, members), max_steps)


def _indices(extent: Extent, step: Extent) -> Iterator[Extent]:
    for z, y in itertools.product(range(0, extent[2], step[2]), range(0, extent[1], step[1])):
        yield from ((x, y, z) for x in range(0, extent[0], step[0]))


def _padded(sizes: Sequence[int]) -> Extent:
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    return x, y, z


def _extent(name: str, sizes: Sequence[int], limits: Extent) -> Extent:
    is_sequence = isinstance(sizes, tuple | list) and 1 <= len(sizes) <= 3
    if not is_sequence or not all(isinstance(size, int | np.integer) for size in sizes):
        raise ArgumentError(f"the {name} must be one to three integers, not {sizes!r}")
    if not all(1 <= size <= limit for size, limit in zip(sizes, limits)):
        raise ArgumentError(f"the {name} is {tuple(sizes)}, but must lie between (1, 1, 1) and {limits}")
    return _padded(sizes)


def _block_size(program: Program, sizes: Sequence[int]) -> Extent:
    block, directives = _extent("block", sizes, (1024, 1024, 64)), program.entry.directives
    limit = min(math.prod(directives.get("maxntid", (1024,))), 1024)
    if math.prod(block) > limit:
        raise ArgumentError(f"the block {block} has more than the {limit} threads that {program.entry.name} allows")
    if block != (required := _padded(directives.get("reqntid", block))):
        raise ArgumentError(f"the block is {block}, but {program.entry.name} requires {required}")
    return block


def _cluster_size(program: Program, sizes: Sequence[int] | None, grid: Extent) -> Extent:
    declared = program.entry.directives.get("reqnctapercluster")
    cluster = _extent("cluster", (declared or (1,)) if sizes is None else sizes, (16, 16, 16))
    if declared and cluster != _padded(declared):
        raise ArgumentError(f"the cluster is {cluster}, but {program.entry.name} requires {_padded(declared)}")
    [limit] = program.entry.directives.get("maxclusterrank", (16 if program.module.architecture >= 90 else 1,))
    if math.prod(cluster) > limit:
        raise ArgumentError(f"the cluster {cluster} has more than the {limit} blocks that this kernel allows")
    if any(blocks % side for blocks, side in zip(grid, cluster)):
        raise ArgumentError(f"the grid {grid} is not a multiple of the cluster {cluster}")
    return cluster


def _check_shared(program: Program, dynamic: int) -> None:
    if not isinstance(dynamic, int | np.integer) or dynamic < 0:
        raise ArgumentError(f"shared_bytes must be a non-negative integer, not {dynamic!r}")
    static, architecture = program.symbols.static_shared_bytes, program.module.architecture
    limit = 1024 * _SHARED_KIB.get(architecture, 48)
    if static + dynamic > limit:
        raise ArgumentError(
            f"{dynamic} dynamic and {static} static bytes of shared memory exceed the {limit} of sm_{architecture}"
        )


def _entry_registers(program: Program, reported: int | None, threads: int) -> int | None:
    """Registers per thread at entry. None if nothing fixes them, in which case ptxas ignores setmaxnreg."""
    if reported is not None:
        if not 1 <= reported <= 255 or round_up(reported, 8) * round_up(threads, WARP) > _REGISTERS_PER_BLOCK:
            raise ArgumentError(f"a block of {threads} threads cannot have {reported} registers each")
        return round_up(reported, 8)
    directives = program.entry.directives
    limits = list(directives.get("maxnreg", ()))
    if bound := directives.get("reqntid") or directives.get("maxntid"):
        resident = round_up(math.prod(bound), WARP) * math.prod(directives.get("minnctapersm", ()))
        limits.append(_REGISTERS_PER_BLOCK // resident)
    return min(*limits, program.largest_register_request or 256) // 8 * 8 if limits else None


def _map_arguments(program: Program, args: Sequence[Argument]) -> tuple[GlobalMemory, dict[bytes, TensorMap]]:
    parameters, symbols = program.entry.parameters, program.symbols
    if len(args) != len(parameters):
        raise ArgumentError(f"{program.entry.name} takes {len(parameters)} arguments, but {len(args)} were given")

    # Parameters and tables come first, at the addresses that decoding gave them.
    memory = GlobalMemory()
    parameter_bytes = memory.add_copy("the parameters", bytes(symbols.parameter_bytes), writable=False)
    constants = memory.add_copy("constant memory", bytes(symbols.constant_bytes), writable=False)
    for table, contents in zip(symbols.tables, program.table_contents):
        if table.space == "global":
            memory.add_copy(table.name, contents, writable=True)
        else:
            constants[symbols.fixed_address(table) :][: len(contents)] = np.frombuffer(contents, np.uint8)
    named = {f"argument {position}": arg for position, arg in enumerate(args)}
    for (name, arg), parameter in zip(named.items(), parameters):
        _check_argument(name, arg, parameter)
    memory.add_arguments({name: arg for name, arg in named.items() if isinstance(arg, np.ndarray)})

    tensor_maps = {}
    for (name, arg), parameter in zip(named.items(), parameters):
        if isinstance(arg, TensorMap):
            encoded = f"the tensor map in {name}".encode().ljust(ENCODED_BYTES)
            tensor_maps[encoded] = arg
        elif isinstance(arg, np.generic):
            encoded = arg.tobytes()
        else:
            encoded = (0 if arg is None else memory.addresses[name]).to_bytes(8, "little")
        offset = symbols.parameter_offsets[parameter]
        parameter_bytes[offset : offset + len(encoded)] = list(encoded)
    return memory, tensor_maps


def _check_argument(name: str, arg: object, parameter: Variable) -> None:
    is_float = parameter.type in ("f32", "f64")
    if isinstance(arg, TensorMap):
        given, fits = "a tensor map", parameter.size == ENCODED_BYTES and parameter.alignment >= 64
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
