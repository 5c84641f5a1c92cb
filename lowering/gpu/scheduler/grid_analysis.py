"""The facts about a grid that the cost model needs under any schedule. They are computed once, at the array stage."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import LoopAxis, Op, Tensor, Value
from tkdsl.ir.ops import OPS, reads_memory
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.ops.merges import chunked_loops
from tkdsl.ir.ops.tile_lists import mask_ops
from tkdsl.lowering.gpu.layouts.layout_inference import are_one_scalar_shape, index_functions
from tkdsl.lowering.gpu.layouts.recurrences import read_out_axes
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, is_access, is_held, long_axes, moved_tile, outside_loops
from tkdsl.lowering.gpu.memory.packed_loads import unpacks_in_pairs
from tkdsl.lowering.gpu.memory.paged_loads import paged_gathers
from tkdsl.lowering.gpu.memory.tma_store import independent_stores
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.ordered_adds import adds_in
from tkdsl.lowering.gpu.peepholes.anchor_slack import allows_slack
from tkdsl.lowering.gpu.peepholes.combined_scales import scalings
from tkdsl.lowering.gpu.peepholes.exponent_folding import constant_factor, from_matmuls, is_logistic, run_time_scalings
from tkdsl.lowering.gpu.peepholes.lazy_rescaling import rescalings
from tkdsl.lowering.gpu.peepholes.polynomial_exponentials import degree_for
from tkdsl.lowering.gpu.peepholes.softmax_loops import softmax_loops
from tkdsl.lowering.gpu.pipelining.software_pipelining import Stages, find_stages
from tkdsl.lowering.gpu.scheduler.extents import Extents
from tkdsl.lowering.gpu.scheduler.liveness import Liveness
from tkdsl.lowering.gpu.scheduler.mma_orientation import Orientations
from tkdsl.lowering.gpu.scheduler.phases import Phase, cut_into_phases
from tkdsl.lowering.gpu.scheduler.tensor_memory_model import TensorMemoryAnalysis
from tkdsl.lowering.gpu.scheduler.tile_shapes import matmuls_of, sorted_sizes
from tkdsl.lowering.gpu.split_k import can_stream, division_of
from tkdsl.lowering.gpu.streaming.load_pipelining import prefetchable_loads
from tkdsl.lowering.gpu.streaming.private_reductions import private_loops
from tkdsl.lowering.gpu.tile_reuse import TileReuse, follows_data, growing_axes
from tkdsl.lowering.gpu.warp_specialization.adding_warp import suits_tma_add
from tkdsl.lowering.gpu.warp_specialization.channels import buffered_loads, producer_loads, staged_vectors
from tkdsl.lowering.gpu.warp_specialization.operand_transforms import read_once
from tkdsl.lowering.gpu.warp_specialization.subtiles import subtiles_among
from tkdsl.lowering.passes.whole_axes import axes_of

ROUTINES = ("div", "floordiv", "mod", "pow", "erf", "tanh", "sin", "cos", "expm1", "log1p", "sqrt")


@dataclass(frozen=True)
class Level:
    """One level of the loop nest: the ops that lie directly within `loops`."""

    loops: tuple[LoopAxis, ...]
    ops: list[Op]
    loads: list[Op]  # the producer's
    matmuls: list[Op]
    stages: Stages | None
    phases: dict[bool, list[Phase]]  # without and with software pipelining

    @cached_property
    def is_innermost(self) -> bool:
        return not any(op.name == "for" for op in self.ops)

    @cached_property
    def accesses(self) -> list[Op]:
        return [op for op in self.ops if is_access(op) and not is_held(op.operands[0])]

    @cached_property
    def dependent_loads(self) -> int:
        """The longest chain of loads that each need the one before, as a gather does its indices."""
        depths: dict[Value, int] = {}
        for op in self.ops:
            depth = max((depths.get(value, 0) for value in op.inputs()), default=0)
            depth += reads_memory(op) and not is_held(op.operands[0])
            depths |= dict.fromkeys(op.results, depth)
        return max(depths.values(), default=0)


class Place(NamedTuple):
    """What the address of an access depends on."""

    access: Op
    level: int
    axes: frozenset[int]  # of the grid
    split_axes: frozenset[int]  # the same, when the parts of a split are its last axis
    loops: list[LoopAxis]
    is_scattered: bool  # whether each element has an address of its own


class GridAnalysis:
    def __init__(
        self, grid: Op, on_tensor_cores: Sequence[Op], assumptions: Assumptions, pingpong: bool = True
    ) -> None:
        """With `pingpong`, the warpgroups that read tensor memory take turns wherever they can."""
        self.grid, self.axes, self.pingpong = grid, grid.axes, pingpong
        self.matmuls, self.on_tensor_cores = matmuls_of(grid), on_tensor_cores
        self.uses_tensor_cores = bool(on_tensor_cores)
        self.orientations = Orientations(grid, on_tensor_cores)
        self.sizes, self.sorted_sizes = list(axes_of(grid)), sorted_sizes(grid)
        self.shapes = {x.shape for op in grid.walk() for x in op.results if isinstance(x.type, Tensor)}
        prefetched = producer_loads(grid.body, on_tensor_cores)
        self.received = {load.result for load in prefetched}
        self.subtiles = {load: subtile.of for load, subtile in subtiles_among(prefetched, grid.body).items()}
        self.pages = {load: pages for load, pages in paged_gathers(grid).items() if load in prefetched}
        self.adds = list(adds_in(grid))
        self.staged_vectors = [load.result for load in staged_vectors(grid)] if on_tensor_cores else []
        # Like the floor, the model takes a mask from data to keep everything, and full tiles never compute it.
        self._masks = mask_ops(grid).difference(prefetched)
        self.levels = list(self._levels(grid, ()))
        self.holders = {x: self.orientations.holder(x) for op in grid.walk() for x in (*op.operands, *op.results)}
        self.takers = {x: self.orientations.takers(x) for x, holder in self.holders.items() if not holder}
        self.homes = {value: block for op in grid.walk() for block in op.regions for value in block.defined()}

        self.cost_rules: dict[Op, Callable[..., None] | None] = {}  # as `op_costs` finds them
        self.taken = _taken_together(grid)
        self.private = dict.fromkeys(op for loop in private_loops(grid) for op in loop.reductions)
        self.prefetchable = {loop.axes[0]: loads for loop, loads in prefetchable_loads(grid).items()}
        self.blocks_registers = are_one_scalar_shape(self.matmuls, on_tensor_cores)
        self.buffered = buffered_loads(grid.body) if self.matmuls and not on_tensor_cores else {}
        self.prefetchable |= {loops[-1].axes[0]: [] for loops in self.buffered.values()}  # but not into registers
        self.read_outs = {} if on_tensor_cores else read_out_axes(grid.body)

        self.dependence = TileReuse(grid)
        loads = [load for level in self.levels for load in level.loads]
        self.gathers = any(load.name == "gather" for load in loads)
        packed = [load for load in loads if "bits" in load.attributes]
        feeds = {
            dot: backward_slice(dot.multiplicands, inputs=operands_of) if packed else set() for dot in self.matmuls
        }
        takers = {load: next((dot for dot in self.matmuls if load.result in feeds[dot]), None) for load in packed}
        self.unpacked = {dot: [load for load in packed if takers[load] is dot] for dot in self.matmuls}
        self.common_loads = self.dependence.common_along([load for load in loads if load.name == "load"])
        self.tma_adds = [add for add in self.adds if loads and not self.gathers and suits_tma_add(add)]
        self.growing, self.follows_data = growing_axes(grid), follows_data(grid)
        self.stores = [op for op in independent_stores(grid.body) if self.holders[op.operands[1]]]

        division = division_of(grid)  # For each loop that `split` divides, the axes of its chunked loops:
        self.split_loops = [[op.axes[0] for op in chunked_loops(loop)] for loop in division.loops] if division else []
        self.can_stream = bool(division and can_stream(grid, division))
        self.held = [op.result for op in grid.body.ops if op.name == "alloc_shared"]
        self.states = division.states if division else []
        self.places = [self._place(op, i) for i, level in enumerate(self.levels) for op in level.accesses]

        self.extents = Extents(grid, assumptions)
        accesses = [op for op in grid.walk() if is_access(op)]
        runs = ((moved_tile(op), contiguous_axis(op)) for op in accesses)
        self.vectors = {x.shape[axis]: x.dtype.itemsize for x, axis in reversed(list(runs)) if axis is not None}

        positions = index_functions(grid.body)
        self.index_arithmetic = {op: _index_arithmetic(op, positions) for op in accesses if "along" in op.attributes}
        self.scalings = {op: found for found in scalings(grid.body) for op in (found.inner, found.outer)}
        self.rescalings, softmaxes = rescalings(grid.body), softmax_loops(grid.body) if on_tensor_cores else []
        self.allows_slack = bool(self.rescalings) and any(map(allows_slack, softmaxes))
        self.polynomial_degrees = {op: degree_for(found) for found in softmaxes for op in found.weights}
        bits = {load.result: load["bits"] for load in packed}
        casts = (op for op in grid.walk() if op.name == "cast" and op.operands[0] in bits)
        self.paired = {op.operands[0] for op in casts if unpacks_in_pairs(bits[op.operands[0]], op.result.dtype)}
        self.whole_words = {dot: load for dot in on_tensor_cores if (load := self._packed_along_depth(dot))}
        self.transformable = set() if self.tma_adds or self.subtiles else _transformable(grid, loads, on_tensor_cores)
        self.folded = set(_folded(grid, positions))
        routines = (op for op in grid.walk() if op.name in ROUTINES and op not in self.folded and not is_logistic(op))
        fewest_axes = 2 if on_tensor_cores else 1  # Beside an accumulator, a routine on a vector costs nothing.
        self.calls_routines = any(len(long_axes(op.result)) >= fewest_axes for op in routines)
        phases = (phase for level in self.levels if level.loops for phase in level.phases[False])
        self.mixes_work = len(self.matmuls) > 1 or any(phase.ops and not phase.is_mma for phase in phases)
        stages = [level.stages for level in self.levels if level.stages]
        self.can_pipeline = bool(stages)
        in_shared = self.received.union(self.staged_vectors)
        weightless = positions | _row_numbers(grid, [load for load in loads if load.name == "gather"])
        weightless |= {op.result for op in mask_ops(grid, only_uniform=True)}
        self.weightless, self.in_shared = weightless, in_shared
        self.with_tensor_memory: dict[Hashable, TensorMemoryAnalysis] = {}  # by the matmuls' plans
        self.live_sets = {
            pipelined: Liveness(grid.body, weightless, in_shared, stages if pipelined else ()).sets
            for pipelined in {False, self.can_pipeline}
        }

    def at(self, assumptions: Assumptions) -> GridAnalysis:
        """The same grid at other sizes."""
        other = copy.copy(self)
        other.extents = Extents(self.grid, assumptions)
        return other

    def _packed_along_depth(self, dot: Op) -> Op | None:
        """The load of 16-bit floats' fields that lie along this matmul's summed axis in memory."""
        depth, loads = dot.operands[0].shape[-1], (x for x in self.unpacked[dot] if x.result in self.paired)
        rows = (x for x in loads if (axis := contiguous_axis(x)) is not None and x.result.shape[axis] == depth)
        return next((load for load in rows if load["extent"][load["packed_axis"]] == depth), None)

    def _place(self, access: Op, level: int) -> Place:
        axes, values = self.dependence.place_of(access)
        is_split = any(chain[0].position in values for chain in self.split_loops)
        loops = [loop for loop in self.levels[level].loops if loop.position in values]
        is_scattered = access.attributes.get("along", 0) is None and moved_tile(access).rank > 0
        return Place(access, level, axes, axes | {len(self.axes)} if is_split else axes, loops, is_scattered)

    def _levels(self, owner: Op, loops: tuple[LoopAxis, ...]) -> Iterator[Level]:
        ops = [op for op in outside_loops(owner.body) if op not in self.subtiles and op not in self._masks]
        loads = [op for op in ops if op.results and op.results[0] in self.received]
        stages = find_stages(owner, self.on_tensor_cores, self.received)
        numbers = {load.result: i for i, load in enumerate(loads)}
        numbers |= {load.result: numbers[whole.result] for load, whole in self.subtiles.items() if whole in loads}
        plain = cut_into_phases(ops, numbers, self.on_tensor_cores, ())
        order = [op for op in stages.order if op not in self._masks] if stages else []
        pipelined = cut_into_phases(order, numbers, self.on_tensor_cores, stages.late) if stages else plain
        yield Level(loops, ops, loads, [op for op in ops if op.name == "dot"], stages, {False: plain, True: pipelined})
        for op in (op for op in ops if op.axes):
            yield from self._levels(op, (*loops, *op.axes))


def _transformable(grid: Op, loads: Sequence[Op], on_tensor_cores: Sequence[Op]) -> set[Value]:
    """The received tiles that transform warps could take, which they do only if TMA serves all the loads."""
    by_tma = all(op.name == "load" and getattr(op.operands[0].type, "aligned", False) for op in loads)
    if not (by_tma and any(instruction_of(dot).reads_shared for dot in on_tensor_cores)):
        return set()
    return read_once([load.result for load in loads if "bits" not in load.attributes], grid.walk())


def _folded(grid: Op, positions: Collection[Value]) -> Iterator[Op]:
    """The ops that most iterations skip: scales folded into an exponential, and masks that only edge tiles need."""
    matmuls, exponentiates = from_matmuls(grid.body), any(op.name in ("exp", "exp2") for op in grid.walk())
    decided = {*positions, *_listed_conditions(grid)}
    yield from run_time_scalings(grid.body, matmuls) if exponentiates else ()
    for op in (op for op in grid.walk() if len(op.results) == 1):
        scales = exponentiates and (factor := constant_factor(op)) and factor[0] in matmuls
        masks = op.name == "where" and op.operands[0] in decided and constant_of(op.operands[2]) is not None
        if scales or masks or (op.result in positions and not op.result.dtype.is_float):
            yield op


def _listed_conditions(grid: Op) -> set[Value]:
    found: set[Value] = set()
    for op in grid.walk():
        is_logic = op.name in ("and", "or", "not", "arrange") and found.issuperset(op.operands)
        if op.name == "listed_mask" or is_logic:
            found.add(op.result)
    return found


def _row_numbers(grid: Op, gathers: Sequence[Op]) -> set[Value]:
    """The vectors that place prefetched rows, and their checks. Each thread that copies holds only a few."""
    indices = backward_slice((index for op in gathers for index in indices_of(op)), inputs=operands_of)
    found = {x for x in indices if x.rank == 1}
    for op in (op for op in grid.walk() if found and OPS[op.name].elementwise and op.result.rank == 1):
        if all(x in found or not x.rank for x in op.operands):
            found.add(op.result)
    return found


def _taken_together(grid: Op) -> set[frozenset[Value]]:
    """The sets of tiles that are in shared memory at once, for a sort, or from when they are made until a `take`."""
    places = {op: i for i, op in enumerate(grid.walk())}
    spans: dict[Value, range] = {}
    for op, loops in grid.body.walk_with_loops():
        if op.name == "sort":
            spans[op.result] = range(places[op], places[op] + 1)
        if op.name == "take":
            source = Arranged.of(op.operands[0]).source
            made = places.get(source.producer or grid, 0)
            last = next((loop for loop in loops if places[loop] > made), op)  # Such a loop keeps it to its end.
            spans[source] = range(made, places[last] + len([*last.walk()]))
    return {frozenset(x for x, span in spans.items() if other.start in span) for other in spans.values()}


def _index_arithmetic(access: Op, positions: Collection[Value]) -> list[Op]:
    """The ops on positions that the addresses of a gather or scatter need. They are repeated where they are used."""
    found = backward_slice(indices_of(access), through=lambda op: op.results[0] in positions, inputs=operands_of)
    return [x.producer for x in found if x in positions and x.producer and x.producer.name not in ("arrange", "iota")]
