"""Check a launch as the driver would, lay out its arguments, and run it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from tkdsl.errors import ArgumentError, Error

from . import scheduler
from .clocks import Clocks
from .counts import Record, Tally
from .lanes import WARP, WIDTH
from .machine import Cluster, Extent, Launch
from .program import Program, load_program
from .recording import ACTIVE
from .regions import GlobalMemory
from .syntax import Variable
from .tensor_map import ENCODED_BYTES, MappedTensor, TensorMap
from .values import Array, round_up

Argument = Array | np.generic | TensorMap | None

_MAX_STEPS = 2_000_000
_SHUFFLED_CLUSTERS = 64  # a GPU starts them roughly in order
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
    max_steps: int | None = None,
    seed: int | None = None,
) -> Record:
    """Run the kernel `entry` of `ptx`, writing its arrays in place, and give the record of what ran.

    Each of `args` is a NumPy array (a pointer to its first element), a NumPy scalar, None (a null pointer) or a
    `TensorMap`. `grid` counts blocks, and `shared_bytes` is dynamic shared memory. `cluster` defaults to the size
    that the kernel declares. `registers` is the count that ptxas reports, which sizes the pool for setmaxnreg;
    it defaults to what the launch bounds allow. `max_steps` limits the work that may go by without reaching new global
    memory. `seed` draws an interleaving of blocks, warpgroups and copies at random.
    """
    program = load_program(ptx, entry)
    grid = _extent("grid", grid, (2**31 - 1, 65535, 65535))
    block = _block_size(program, block)
    cluster = _cluster_size(program, cluster, grid)
    _check_shared(program, shared_bytes)
    entry_registers = _entry_registers(program, registers, math.prod(block))
    recordings = ACTIVE.get()
    max_steps = _option("max_steps", max_steps, *(each.max_steps for each in recordings), _MAX_STEPS)
    seed = _option("seed", seed, *(each.seed for each in recordings))
    random = None if seed is None else Random(seed)

    clocks = Clocks(math.prod(cluster), round_up(math.prod(block), WIDTH) // WARP)
    memory, arrays = GlobalMemory(clocks), _arrays(args)
    tensor_maps = _map_arguments(program, args, memory)
    plan = Launch(program, grid, block, cluster, shared_bytes, entry_registers, memory, tensor_maps, clocks, Tally())
    try:
        with np.errstate(all="ignore"):
            scheduler.run(_clusters(plan, random), max_steps or 0, random)
    except Error as error:
        program.sources.annotate(error)
        raise
    regions = {position: (array, memory.region_of[_name(position)].number) for position, array in arrays.items()}
    record = Record(program, plan.tally, regions)
    for each in recordings:
        each.records.append(record)
    return record


def _option(name: str, *choices: int | None) -> int | None:
    """The first that is given."""
    value = next((choice for choice in choices if choice is not None), None)
    if value is not None and (not isinstance(value, int | np.integer) or value < 0):
        raise ArgumentError(f"{name} must be a non-negative integer, not {value!r}")
    return None if value is None else int(value)


def _clusters(plan: Launch, random: Random | None) -> Iterator[Cluster]:
    corners = _indices(plan.grid, plan.cluster)
    while wave := list(itertools.islice(corners, _SHUFFLED_CLUSTERS)):
        if random:
            random.shuffle(wave)
        for x, y, z in wave:
            yield Cluster(plan, [(x + i, y + j, z + k) for i, j, k in _indices(plan.cluster, (1, 1, 1))])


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


def _name(position: int) -> str:
    return f"argument {position}"


def _arrays(args: Sequence[Argument]) -> dict[int, Array]:
    """By position, the arrays that are passed by pointer or by tensor map."""
    unwrapped = (arg.array if isinstance(arg, TensorMap) else arg for arg in args)
    return {position: arg for position, arg in enumerate(unwrapped) if isinstance(arg, np.ndarray)}


def _map_arguments(program: Program, args: Sequence[Argument], memory: GlobalMemory) -> dict[bytes, MappedTensor]:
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
    memory.add_arguments({_name(position): array for position, array in _arrays(args).items()})

    tensor_maps = {}
    for (name, arg), parameter in zip(named.items(), parameters):
        if isinstance(arg, TensorMap):
            encoded = f"the tensor map in {name}".encode().ljust(ENCODED_BYTES)
            tensor_maps[encoded] = MappedTensor(arg, memory.region_of[name])
        elif isinstance(arg, np.generic):
            encoded = arg.tobytes()
        else:
            encoded = (0 if arg is None else memory.address_of(name, arg)).to_bytes(8, "little")
        offset = symbols.parameter_offsets[parameter]
        parameter_bytes[offset : offset + len(encoded)] = list(encoded)
    return tensor_maps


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
