"""How many cycles each op of a grid keeps each unit of an SM busy, for a whole block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Memory, Op
from tkdsl.ir.dtypes import float32
from tkdsl.ir.layouts import TENSOR_LANES, VECTOR_BYTES, WARP, WARPGROUP
from tkdsl.ir.ops import OPS
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.ops.scheduled import SHARED_MEMORY
from tkdsl.ir.ops.sorting import network_steps
from tkdsl.lowering.gpu.encodings.costs import decoding_work, is_scaled, multiplied_bytes, sparse_side, staging_work
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, has_vector_atomics, is_held, long_axes, moved_tile
from tkdsl.lowering.gpu.memory.packed_loads import PAIRED_UNPACKING_INSTRUCTIONS, WHOLE_WORD_INSTRUCTIONS
from tkdsl.lowering.gpu.mma.instructions import MMA_SYNC, TCGEN05, instruction_of
from tkdsl.lowering.gpu.mma.partition import MmaPartition
from tkdsl.lowering.gpu.peepholes.combined_scales import PAIR_INSTRUCTIONS
from tkdsl.lowering.gpu.peepholes.exponent_folding import is_logistic
from tkdsl.lowering.gpu.peepholes.paired_floats import PAIRED_OPS
from tkdsl.lowering.gpu.scheduler.add_costs import add_work
from tkdsl.lowering.gpu.scheduler.footprint import LANES_PER_ROW, Footprint
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis
from tkdsl.lowering.gpu.scheduler.look_back_costs import look_back_work
from tkdsl.lowering.gpu.scheduler.phases import Phase
from tkdsl.lowering.gpu.scheduler.tensor_memory_model import TensorMemoryUse
from tkdsl.lowering.gpu.scheduler.tiled_grid import stored_size
from tkdsl.lowering.gpu.streaming.hoisted_reciprocals import (
    FLOAT_DIVISION_INSTRUCTIONS,
    instructions_with_reciprocals,
    shares_a_divisor,
)
from tkdsl.lowering.gpu.targets import Machine

Work = defaultdict[str, float]  # cycles, by unit; under "latency", those spent only waiting

CACHE_LINE = 128
EXCHANGE_BARRIERS = 7  # as long as two barriers across a cluster take, and a load from a peer
ONE_SPECIAL = ("exp", "exp2", "log", "log2", "rsqrt")  # other special functions also take some ordinary instructions
SPECIAL_INSTRUCTIONS = 8
DIVISION_INSTRUCTIONS = 20  # of integers, by a divisor that is not a constant
SHUFFLE_INSTRUCTIONS = 8  # to finish one reduced element of an accumulator
SHUFFLE_CYCLES = 25
CACHED_INSTRUCTIONS = 8192  # 128 KiB of code; beyond that, fetching is assumed to slow a thread in proportion
COMPARATOR_INSTRUCTIONS = 3  # for each 32 bits of a word: half a comparison and a selection, at half the rate
ADDRESS_INSTRUCTIONS = 5  # for each index of a gathered vector: a 64-bit bounds test, and its share of the address
SCALAR_ACCESS_INSTRUCTIONS = 3  # for each element that cannot move as part of a vector
UNPACKING_INSTRUCTIONS = 3.5  # for each field: its share of a load and of an address, and a shift each way
HOISTED_ROW_INSTRUCTIONS = 6  # for a vector that a producer copies: a 64-bit addition, its test, and the copy
BYTEWISE_INSTRUCTIONS = 2.5  # for each 8-bit element that moves to or from a fragment: an access, a shift and a mask
CROSSWISE_COST = 4  # bank conflicts, in a transpose through registers
TRANSPOSING_COST = 3  # wavefronts for each one needed, when a fragment's elements are read one by one
TRANSFORM_INSTRUCTIONS = 0.6  # for each byte that is transposed or permuted within shared memory
FRAGMENT_INSTRUCTIONS = 0.35  # for each element of an A that is transposed on its way into registers, in vectors
STAGING_INSTRUCTIONS = 14  # for each vector of its operands: a bounds test, an address, a load and a store
SCALAR_LOOP_INSTRUCTIONS = 8  # for the counter and the addresses of a scalar matmul's loop
PAIRED = (*PAIRED_OPS, "reduce")  # two elements to an instruction, by `.f32x2` or a maximum of three
SWAPPING_COST = 1.01  # Other things being equal, a matmul stays as it was written.


def work_of(ops: Iterable[Op], footprint: Footprint, machine: Machine) -> Work:
    work: Work = defaultdict(float)
    rules = footprint.analysis.cost_rules
    for op in ops:
        if op not in rules:
            rules[op] = _rule_for(op, footprint.analysis)
        if rule := rules[op]:
            rule(work, op, footprint, machine)
    return work


def phase_work(phases: Sequence[Phase], i: int, footprint: Footprint, machine: Machine) -> Work:
    """A phase also moves the next one's operands into place."""
    if (own := footprint.work.get(key := (id(phases[i]), machine))) is None:
        own = footprint.work[key] = work_of(phases[i].ops, footprint, machine)
    work = defaultdict(float, own)
    for dot in (op for later in phases[i + 1 : i + 2] if later.is_mma for op in later.ops):
        for unit, cycles in preparation(dot, footprint, machine).items():
            work[unit] += cycles
    return work


def _rule_for(op: Op, analysis: GridAnalysis) -> Callable[[Work, Op, Footprint, Machine], None] | None:
    """Returns the function that adds the work of `op` under any schedule, or None if it is free."""
    if op.name in ("load", "store") and is_held(op.operands[0]):
        return _held_access
    if op in analysis.adds:
        return _add
    if op.name in ("load", "store", "gather", "scatter"):
        return _access
    if rule := {"all_gather": _all_gather, "look_back": _look_back, "sort": _sort, "dot": _matmul}.get(op.name):
        return rule
    if op in analysis.private:
        return _private_reduction
    if shares_a_divisor(op) and not analysis.matmuls:
        return _quotient
    if op.name in ("reduce", "scan") and not analysis.holders[op.operands[0]]:
        return across_threads
    if op.name in ("arrange", "expect", "alloc_shared") or not op.results:
        return None
    return _arithmetic if op.results[0].rank or op.name == "reduce" else None


def _held_access(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    """A column meets only some of the banks."""
    memory, tile = op.operands[0].type, moved_tile(op)
    assert isinstance(memory, Memory) and memory.contiguous is not None
    pitch = memory.shape[memory.contiguous]
    if contiguous_axis(op) is None and isinstance(pitch, int):
        conflicts = math.gcd(pitch * tile.dtype.itemsize // 4, WARP)
        work["shared"] += max(footprint.elements(tile) * conflicts / WARP, footprint.threads / WARP)
        work["alu"] += SCALAR_ACCESS_INSTRUCTIONS * max(footprint.elements(tile), footprint.threads) / machine.lanes
    else:
        work["shared"] += footprint.bytes(tile) / machine.shared_rate


def _add(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    for unit, cycles in add_work(op, footprint, machine).items():
        work[unit] += cycles


def _all_gather(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    work["latency"] += EXCHANGE_BARRIERS * machine.barrier_cycles


def _look_back(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    for unit, cycles in look_back_work(op, footprint, machine).items():
        work[unit] += cycles


def _private_reduction(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    spread = footprint.spread(op.operands[0], op["axes"][-1])
    work["alu"] += spread.registers * spread.others * footprint.threads / machine.lanes


def across_threads(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    """A reduction or scan: within each thread, then by shuffles, and then between warps through shared memory."""
    is_scan = op.name == "scan"
    combining = len(op["combine"].steps) if is_scan else 1
    spread = footprint.spread(op.operands[0], op["axis"] if is_scan else op["axes"][-1])
    shuffles = math.log2(spread.lanes * spread.warps)
    partials = spread.others
    if is_scan and shuffles:  # Each run of neighbours is scanned across the threads, and then corrected.
        is_along_vectors = op.operands[0].shape[op["axis"]] in footprint.analysis.vectors
        partials *= max(spread.registers * op.operands[0].dtype.itemsize // VECTOR_BYTES, 1) if is_along_vectors else 1
    own = spread.registers * spread.others * (2 if is_scan and shuffles else 1)
    work["alu"] += (own * combining + partials * shuffles * (combining + 1)) * footprint.threads / machine.lanes
    work["shared"] += partials * (shuffles + 2 * (spread.warps > 1)) * len(op.results) * footprint.threads / WARP
    work["latency"] += shuffles * SHUFFLE_CYCLES + (2 * machine.barrier_cycles if spread.warps > 1 else 0)


def _sort(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    """A bitonic network. Each merge that crosses warps changes the layout twice, and the result changes it once."""
    length, words = footprint.capacity[op["length"]], op.result.dtype.itemsize // 4
    spread, padded = footprint.spread(op.result, op["axis"]), 1 << (length - 1).bit_length()
    elements = max(footprint.elements(op.result) * footprint.copies(op.result) * padded / length, footprint.threads)
    steps = network_steps(padded)
    shuffles = sum(1 << bit >= spread.registers for _, bit in steps)
    conversions = 2 * math.log2(spread.warps) + (1 if shuffles else 0) + (2 if padded > length else 0)
    instructions = elements * words * (len(steps) * COMPARATOR_INSTRUCTIONS + 2 * shuffles)
    fetching = max(instructions / footprint.threads / CACHED_INSTRUCTIONS, 1)  # Unrolled steps have no reuse.
    work["alu"] += instructions * fetching / machine.lanes
    work["shared"] += elements * words * (shuffles + 2 * conversions) / WARP
    work["latency"] += shuffles * SHUFFLE_CYCLES + 2 * conversions * machine.barrier_cycles


def _arithmetic(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    result = op.results[0]
    fewest = footprint.threads * footprint.fewest_held(result)
    elements: float = max(footprint.elements(result) * footprint.copies(result), fewest)
    if op.name == "reduce":
        source = op.operands[0]
        elements = footprint.elements(source) * footprint.copies(source) + SHUFFLE_INSTRUCTIONS * elements
        if footprint.crosses_warps(op):
            work["latency"] += machine.barrier_cycles
    elif op.name == "scan":
        in_one_thread = elements / footprint.capacity[result.shape[op["axis"]]] >= 2 * footprint.threads
        elements *= (len(op["combine"].steps) + 1) * (1 if in_one_thread else 6)
    elif op.name == "take":
        work["shared"] += elements / WARP
    elif op.name in ELEMENTWISE and ELEMENTWISE[op.name].special and op not in footprint.analysis.folded:
        work["special"] += elements / machine.special_lanes
        elements *= 1 if op.name in ONE_SPECIAL or is_logistic(op) else _instructions(op)
    elif op in footprint.analysis.scalings:
        elements *= _share_of_scaling(op, footprint)
    elif op in footprint.analysis.folded or not OPS[op.name].elementwise:
        elements /= 8
    elif op.name == "cast" and result.dtype.is_narrow_float:
        in_pairs = op.operands[0].dtype.is_float or op.operands[0] in footprint.analysis.paired
        elements *= 0.5 if in_pairs else 1.5
    if machine.paired_floats and op.name in PAIRED and result.dtype is float32 and footprint.analysis.uses_tensor_cores:
        elements /= 2
    work["alu"] += elements / machine.lanes


def _quotient(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    """A division by a broadcast, which goes through reciprocals if a thread has enough elements for each."""
    view, registers = Arranged.of(op.operands[1]), [footprint.spread(op.result, i) for i in range(op.result.rank)]
    elements = math.prod(spread.registers for spread in registers)
    divisors = math.prod(spread.registers for spread, axis in zip(registers, view.axes) if axis is not None)
    instructions = min(instructions_with_reciprocals(elements, divisors), FLOAT_DIVISION_INSTRUCTIONS * elements)
    reciprocals = divisors if instructions < FLOAT_DIVISION_INSTRUCTIONS * elements else elements
    work["alu"] += instructions * footprint.threads / machine.lanes
    work["special"] += reciprocals * footprint.threads / machine.special_lanes


def _share_of_scaling(mul: Op, footprint: Footprint) -> float:
    """The second scale joins the sum's FMA. The first costs less if a thread has few pairs of scales to combine."""
    scaling, holder = footprint.analysis.scalings[mul], footprint.analysis.holders[mul.result]
    if mul is scaling.outer or not holder:
        return float(mul is scaling.inner)
    runs = [math.gcd(run, footprint.capacity[size]) for run, size in zip(scaling.repeats, mul.result.shape)][-2:]
    rows, columns = runs[::-1] if footprint.is_swapped(mul.result, holder) else runs
    sharing = (2 if rows >= MMA_SYNC.rows else 1) * max(columns / LANES_PER_ROW, min(columns, 2))
    return min(PAIR_INSTRUCTIONS / sharing, 1)


def _instructions(op: Op) -> int:
    """For one element."""
    if not (op.name in ELEMENTWISE and ELEMENTWISE[op.name].special):
        return 1
    if op.result.dtype.is_float:
        return SPECIAL_INSTRUCTIONS
    return DIVISION_INSTRUCTIONS if constant_of(op.operands[-1]) is None else 3  # A constant's reciprocal is known.


def _access(work: Work, op: Op, footprint: Footprint, machine: Machine) -> None:
    analysis, tile, axis = footprint.analysis, moved_tile(op), contiguous_axis(op)
    row_bytes = (1 if axis is None else footprint.capacity[tile.shape[axis]]) * stored_size(tile)
    waste = math.sqrt(max(CACHE_LINE / row_bytes, 1))  # Neighbouring tiles use some of the rest of a cache line.
    if tile not in analysis.received:
        holder = analysis.holders[tile]
        waste *= CROSSWISE_COST if holder and axis != tile.rank - 1 - footprint.is_swapped(tile, holder) else 1
        # `hoist_small_loads` hides a vector's latency. Without MMAs, `occupancy_model` counts the waits.
        if op.results and len(long_axes(tile)) > 1 and analysis.uses_tensor_cores:
            work["latency"] = max(work["latency"], machine.load_latency)
    work["l2"] += footprint.moved_bytes(op, fullest=True) * waste / machine.l2_rate
    if tile in footprint.transformed:
        work["alu"] += TRANSFORM_INSTRUCTIONS * footprint.bytes(tile) / machine.lanes
        work["shared"] += 2 * footprint.bytes(tile) / machine.shared_rate
    if tile.rank:
        work["alu"] += _addressing(op, footprint, machine) / machine.lanes


def _addressing(op: Op, footprint: Footprint, machine: Machine) -> float:
    """The instructions of an access, over all threads. A window of aligned vectors needs next to none."""
    analysis, tile, memory = footprint.analysis, moved_tile(op), op.operands[0].type
    assert isinstance(memory, Memory)
    if op not in analysis.index_arithmetic:
        is_vectorized = memory.aligned and contiguous_axis(op) is not None
        return 0 if is_vectorized else SCALAR_ACCESS_INSTRUCTIONS * footprint.bytes(tile) / memory.dtype.itemsize
    if op in analysis.pages and op not in footprint.gathers:
        return 0
    distinct = math.prod(max(footprint.capacity[size] / same, 1) for size, same in zip(tile.shape, op["repeats"]))
    vector = VECTOR_BYTES // tile.dtype.itemsize if memory.aligned and op["along"] is not None else 1
    if op.attributes.get("combine"):  # A thread holds only pairs of an accumulator's neighbours.
        vector = min(vector, 2 if analysis.holders[tile] else vector) if machine.tma and has_vector_atomics(op) else 1
    vectors = distinct / vector
    if machine.tma and tile in analysis.received:
        return float(vectors * _producer_addressing(op, footprint))
    # A thread that prefetches copies one vector of each row. Others share a row's arithmetic among its vectors.
    steps = (x for x in analysis.index_arithmetic[op] if tile in analysis.received or x.result.shape == tile.shape)
    return float(vectors * (ADDRESS_INSTRUCTIONS * memory.rank + sum(map(_instructions, steps))))


def _producer_addressing(gather: Op, footprint: Footprint) -> float:
    """For each vector. Arithmetic that has left the gather's loop is shared among that loop's iterations."""
    analysis = footprint.analysis
    runs = {op: footprint.repeats(level) for level in analysis.levels for op in level.ops}
    own, views = max(runs[gather], 1), (Arranged.of(index).source for index in indices_of(gather) if index.rank)
    arithmetic = sum(_instructions(op) * runs.get(op, 1) for op in analysis.index_arithmetic[gather])
    made = (x.producer for x in views if x.producer and x.producer.name != "iota")
    return HOISTED_ROW_INSTRUCTIONS + (arithmetic + ADDRESS_INSTRUCTIONS * sum(runs.get(op, 1) for op in made)) / own


def preparation(dot: Op, footprint: Footprint, machine: Machine) -> Work:
    """The cost of moving a matmul's operands into place. Loop-invariant operands move once, so they count as free."""
    work: Work = defaultdict(float)
    homes = footprint.analysis.homes
    for side, source in enumerate(Arranged.of(operand).source for operand in dot.multiplicands):
        transposed, staged = (dot, side) in footprint.transposed, (dot, side) in footprint.staged_operands
        if not (transposed or staged) or homes.get(source) is not homes[dot.result]:
            continue
        size = dot.operands[side].dtype.itemsize
        if transposed and staged and stored_size(source) == size:
            passes, each = 2, TRANSFORM_INSTRUCTIONS * size
        elif transposed and footprint.has_permuted_rows(dot):
            passes, each = 1, FRAGMENT_INSTRUCTIONS
        else:
            passes = (TRANSPOSING_COST if transposed else 1) * (2 if staged else 1)
            is_bytewise = stored_size(source) == 1 and (transposed or footprint.analysis.holders[source])
            each = BYTEWISE_INSTRUCTIONS if is_bytewise else 1
        work["shared"] += passes * footprint.bytes(dot.operands[side]) / machine.shared_rate
        work["alu"] += each * footprint.elements(dot.operands[side]) / machine.lanes
        work["latency"] += 2 * machine.barrier_cycles if staged else 0
    if "encodings" in dot.attributes and footprint.plans[dot].in_tensor_memory:
        *shape, depth = (footprint.capacity[size] for size in (*dot.result.shape[-2:], dot.operands[0].shape[-1]))
        instructions, wavefronts = staging_work(dot, shape, depth, footprint.threads // WARP)
        work["alu"] += instructions * WARP / machine.lanes
        work["shared"] += wavefronts
    paired = WHOLE_WORD_INSTRUCTIONS if dot in footprint.in_whole_words else PAIRED_UNPACKING_INSTRUCTIONS
    for load in footprint.analysis.unpacked[dot]:
        each = paired if load.result in footprint.analysis.paired else UNPACKING_INSTRUCTIONS
        work["alu"] += each * footprint.elements(load.result) / machine.lanes
    return work


def _matmul(work: Work, dot: Op, footprint: Footprint, machine: Machine) -> None:
    plan, elements = footprint.plans[dot], footprint.elements(dot.result) * footprint.copies(dot.result)
    size, depth = multiplied_bytes(dot), footprint.capacity[dot.operands[0].shape[-1]]
    if not plan.uses_tensor_cores:
        _scalar_matmul(work, dot, footprint, machine)
        return
    if footprint.tensor_memory and plan.in_tensor_memory:
        _tensor_memory_matmul(work, dot, footprint.tensor_memory, footprint, machine)
        return
    columns = plan.columns_each([footprint.capacity[size] for size in dot.result.shape[-2:]], footprint.warpgroups)
    mma = instruction_of(dot)
    blocks, steps = elements / (mma.warpgroup_rows * columns), depth * size / mma.depth_bytes
    # An instruction reads shared operands anew each time. A warp that loads fragments reuses them across its tile.
    passes = columns // mma.columns(columns, footprint.warpgroups) if SHARED_MEMORY in mma.a_spaces else 1
    rows_read = mma.warpgroup_rows * blocks * passes if _is_in_shared(dot, plan.swapped, footprint) else 0
    columns_read = columns * (blocks if mma.reads_shared else footprint.warpgroups * WARPGROUP // WARP)
    rate = machine.tensor_flops * (machine.scaled_rate if is_scaled(dot) else 1)
    work["tensor"] += elements * depth * size / rate * machine.mma_slowdown * _swapping_cost(plan)
    if "encodings" in dot.attributes:
        instructions, wavefronts = decoding_work(dot, plan.swapped, (mma.warpgroup_rows * blocks, columns_read), depth)
        work["alu"] += instructions * WARP / machine.lanes
        work["shared"] += wavefronts
        if sparse_side(dot) is not None:
            columns_read *= 2
    work["shared"] += (rows_read + columns_read) * steps * mma.depth_bytes / machine.shared_rate


def _swapping_cost(plan: MmaPartition) -> float:
    return SWAPPING_COST if plan.swapped else 1


def _tensor_memory_matmul(work: Work, dot: Op, use: TensorMemoryUse, footprint: Footprint, machine: Machine) -> None:
    """Each instruction reads its own rows of A and columns of B. One of 64 rows takes as long as one of 128."""
    plan, (rows, columns) = footprint.plans[dot], use.shape(dot)
    blocks, depth = use.blocks(dot), footprint.capacity[dot.operands[0].shape[-1]] * multiplied_bytes(dot)
    passes = columns // TCGEN05.columns(columns, 1) if _is_in_shared(dot, plan.swapped, footprint) else 0
    work["tensor"] += blocks * TENSOR_LANES * columns * depth / machine.tensor_flops * _swapping_cost(plan)
    reads_of_b = blocks * (1 if sparse_side(dot) is None else 2)
    work["shared"] += (rows * passes + columns * reads_of_b) * depth / machine.shared_rate


def _scalar_matmul(work: Work, dot: Op, footprint: Footprint, machine: Machine) -> None:
    """A thread loads a vector for each of its rows and columns. Unless its tile is square, it is one vector wide."""
    each = max(footprint.elements(dot.result) / footprint.threads, 1)
    steps = footprint.capacity[dot.operands[0].shape[-1]] * footprint.threads
    vector = VECTOR_BYTES // max(dot.result.dtype.itemsize, 4)
    rows, columns = footprint.thread_tile(dot) or (each / min(each, vector), min(each, vector))
    work["alu"] += (each + (rows + columns + SCALAR_LOOP_INSTRUCTIONS) / vector) * steps / machine.lanes
    work["shared"] += (rows / vector + columns) * steps / WARP
    homes = footprint.analysis.homes
    staged = sum(footprint.bytes(x) for x in dot.multiplicands if homes.get(Arranged.of(x).source) is homes[dot.result])
    work["alu"] += STAGING_INSTRUCTIONS * staged / VECTOR_BYTES / machine.lanes


def _is_in_shared(dot: Op, side: int, footprint: Footprint) -> bool:
    source = Arranged.of(dot.operands[side]).source
    is_read_in_place = source in footprint.analysis.received and (dot, side) not in footprint.transposed
    return is_read_in_place or (dot, side) in footprint.staged_operands
