"""Run one launch, from its PTX and arguments to its record."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from tkdsl.errors import ArgumentError, Error, RaceError

from . import limits
from .arguments import Argument, array_regions, map_arguments
from .counters.counts import Record, Tally
from .execution import scheduler
from .execution.lanes import WARP, WIDTH
from .execution.machine import Cluster, Extent, Launch
from .memory.global_memory import GlobalMemory
from .ptx.program import load_program
from .ptx.types import round_up
from .race_detection.clocks import Clocks
from .race_detection.earlier_launches import Stream
from .race_detection.releases import Releases
from .recording import ACTIVE

_MAX_STEPS = 2_000_000
_SHUFFLED_CLUSTERS = 64  # a GPU starts them roughly in order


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
    cooperative: bool = False,
    stream: Stream | None = None,
    dependent: bool = False,
    strict_tcgen05: bool | None = None,
) -> Record:
    """Run the kernel `entry` of `ptx`, writing its arrays in place, and give the record of what ran.

    Each of `args` is a NumPy array (a pointer to its first element), a NumPy scalar, None (a null pointer) or a
    `TensorMap`. `grid` counts blocks, and `shared_bytes` is dynamic shared memory. `cluster` defaults to the size
    that the kernel declares. `registers` is the count that ptxas reports, which sizes the pool for setmaxnreg;
    it defaults to what the launch bounds allow. `max_steps` limits the work that may go by without reaching new global
    memory. `seed` draws an interleaving of blocks, warpgroups and copies at random. The blocks of a `cooperative`
    launch are all resident at once. A `dependent` one may start before the earlier launches on its `stream` have ended.
    Unless `strict_tcgen05` is false, tcgen05 needs its thread-sync fences, and a wait before loaded registers are used.
    """
    if not isinstance(ptx, str):
        raise ArgumentError(f"the PTX must be a str, not {type(ptx).__name__}")
    program = load_program(ptx, entry)
    if dependent and (stream is None or program.module.architecture < 90):
        raise ArgumentError("a dependent launch needs a `stream`, and sm_90 or later")
    grid = limits.grid_size(grid)
    block = limits.block_size(program, block)
    cluster = limits.cluster_size(program, cluster, grid)
    limits.check_shared(program, shared_bytes)
    entry_registers = limits.entry_registers(program, registers, math.prod(block))
    recordings = ACTIVE.get()
    max_steps = _option("max_steps", max_steps, *(each.max_steps for each in recordings))
    seed = _option("seed", seed, *(each.seed for each in recordings))
    choices = strict_tcgen05, *(each.strict_tcgen05 for each in recordings), True
    is_strict = next(choice for choice in choices if choice is not None)
    random = None if seed is None else Random(seed)

    clocks = Clocks(math.prod(cluster), round_up(math.prod(block), WIDTH) // WARP)
    memory = GlobalMemory(clocks)
    tensor_maps = map_arguments(program, args, memory)
    if stream:
        memory.enter(stream, entry, dependent)
    sizes = grid, block, cluster, shared_bytes, entry_registers
    state = Launch(program, *sizes, memory, tensor_maps, clocks, Releases(clocks), Tally(), is_strict)
    try:
        with np.errstate(all="ignore"):
            scheduler.run(_clusters(state, random), _MAX_STEPS if max_steps is None else max_steps, random, cooperative)
    except Error as error:
        program.sources.annotate(error)
        raise
    if dependent and not memory.has_waited:
        raise RaceError(
            f"the dependent launch {entry} may end before the launches that precede it, which later work waits for",
            hint="at least one of its threads must run griddepcontrol.wait",
        )
    if stream:
        memory.leave(stream)
    record = Record(program, state.tally, array_regions(args, memory))
    for each in recordings:
        each.records.append(record)
    return record


def _option(name: str, *choices: int | None) -> int | None:
    """The first that is given."""
    for choice in choices:
        if choice is not None:
            limits.check_count(name, choice)
            return int(choice)
    return None


def _clusters(launch: Launch, random: Random | None) -> Iterator[Cluster]:
    corners = _indices(launch.grid, launch.cluster)
    while wave := list(itertools.islice(corners, _SHUFFLED_CLUSTERS)):
        if random:
            random.shuffle(wave)
        for x, y, z in wave:
            yield Cluster(launch, [(x + i, y + j, z + k) for i, j, k in _indices(launch.cluster, (1, 1, 1))])


def _indices(extent: Extent, step: Extent) -> Iterator[Extent]:
    for z, y in itertools.product(range(0, extent[2], step[2]), range(0, extent[1], step[1])):
        yield from ((x, y, z) for x in range(0, extent[0], step[0]))
