"""What a grid keeps in tensor memory under one schedule, and what its issuer can do without the consumers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from tkdsl.ir.core import Op, Value
from tkdsl.ir.layouts import TENSOR_COLUMNS, WARPGROUP, block_rows
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.encodings.costs import EXTRA_SLOTS, WIDENED_SLOTS, encodings_of, is_widened, slot_columns
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, long_axes
from tkdsl.lowering.gpu.mma.partition import MmaPartition
from tkdsl.lowering.gpu.scheduler.liveness import Liveness
from tkdsl.lowering.gpu.tensor_memory.access_layouts import has_room_for_rows
from tkdsl.lowering.gpu.tensor_memory.pairs import halved_loads, suits_a_pair
from tkdsl.lowering.gpu.tensor_memory.placement import Placement, operand_source
from tkdsl.lowering.gpu.tensor_memory.slices import SLICE_REGISTERS

if TYPE_CHECKING:
    from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis, Level


class TensorMemoryAnalysis:
    """The facts that hold for one choice of the matmuls' plans, whatever the tile sizes."""

    def __init__(self, analysis: GridAnalysis, plans: Mapping[Op, MmaPartition]) -> None:
        self.placement = placement = Placement(analysis.grid.body, plans, analysis.orientations, analysis.pingpong)
        self.plans, accumulators = plans, placement.accumulators
        self.in_place = {x for x in analysis.received if x.producer and "bits" not in x.producer.attributes}
        self.encoded = [dot for dot in plans if any(encodings_of(dot))]
        self.moved: dict[Op, list[Value]] = defaultdict(list)  # between registers and tensor memory, for each op
        unread = set[Value]()
        for value in accumulators.of:
            if reader := next((use.op for use in accumulators.uses_of(value) if not accumulators.stays(use)), None):
                self.moved[reader].append(value)
            else:
                unread.add(value)
        for op, position in (use for use in accumulators.entries if not accumulators.stays(use)):
            if Arranged.of(written := op.operands[position]).source.rank:
                self.moved[op].append(written)
        sliced = {value for group in placement.slices for value in (*group.axes, *group.inputs)}
        sources = {value for group in placement.slices for value in group.sources}
        self.lazy_rescalings = [op for op in analysis.rescalings if op.operands[0] in sources]  # that a warp can skip
        zeros = {op.operands[position] for op, position in accumulators.entries if op not in self.moved}
        outside = unread | sliced | zeros
        self.live_sets = Liveness(analysis.grid.body, analysis.weightless, analysis.in_shared, (), outside).sets
        self.leading = {id(level): self._leading(level, analysis) for level in analysis.levels}
        loops = [op for op in analysis.grid.walk() if op.name == "for"]
        # The next iteration cannot start until the consumers have seen these loops' sums.
        self.draining = {
            op.axes[0] for op in loops if any(x in accumulators.of and x not in outside for x in op.carried)
        }
        # ptxas needs spare registers to add what it loads from tensor memory to such a sum.
        self.sums_in_registers = any(long_axes(x)[1:] and x not in accumulators.of for op in loops for x in op.carried)
        read = accumulators.of.keys() - unread
        self.read_afterwards = {op.axes[0] for op in loops if not read.isdisjoint(op.results)}

    def _leading(self, level: Level, analysis: GridAnalysis) -> list[Op]:
        """The matmuls that need nothing from the consumers in their own iteration."""

        def is_ready(dot: Op, source: Value) -> bool:
            return source in self.in_place or analysis.homes.get(source) is not analysis.homes[dot.result]

        dots = (dot for dot in level.matmuls if dot in self.plans and not (dot.accumulator or dot in self.encoded))
        return [dot for dot in dots if all(is_ready(dot, operand_source(x)) for x in dot.multiplicands)]

    def running_ahead(self, level: Level, is_pipelined: bool) -> list[Op]:
        """Without software pipelining, the issuer gets ahead only if no later matmul makes it wait."""
        leading = self.leading[id(level)]
        is_alone = len(leading) == sum(dot in self.plans for dot in level.matmuls)
        return leading if level.loops and (is_alone or (is_pipelined and level.is_innermost)) else []

    def can_pipeline(self, level: Level) -> bool:
        return bool(self.running_ahead(level, True)) and not self.running_ahead(level, False)

    def is_unattended(self, level: Level) -> bool:
        """Whether the consumers have nothing to do in this loop, and so can work on the last result meanwhile."""
        work = (op for phase in level.phases[False] for op in phase.ops)
        are_direct = all(operand_source(x) in self.in_place for dot in level.matmuls for x in dot.multiplicands)
        is_idle = not any(op in self.moved or (op not in self.plans and _makes_floats(op)) for op in work)
        are_dense = set(self.encoded).isdisjoint(level.matmuls)
        return bool(level.loops and level.matmuls) and are_direct and is_idle and are_dense


def _makes_floats(op: Op) -> bool:
    """Any other work in a loop of MMAs finds the addresses of its loads."""
    return not op.results or any(result.rank and result.dtype.is_float for result in op.results)


class TensorMemoryUse:
    """The same at one choice of tile sizes."""

    def __init__(self, facts: TensorMemoryAnalysis, length: Callable[[Size], int], warpgroups: int) -> None:
        self.facts, self.length, self.warpgroups = facts, length, warpgroups
        allocation = facts.placement.allocate(length, warpgroups, facts.in_place)
        self.operands, self.turns = allocation.operands, allocation.turns
        self.columns = allocation.ring_columns + allocation.operand_columns
        self.widened_bytes = 0
        for dot in facts.encoded:
            shape, depth = [*map(length, dot.result.shape[-2:])], length(dot.operands[0].shape[-1])
            self.columns += EXTRA_SLOTS * slot_columns(dot, shape, depth)
            widened_rows = sum(n for side, n in enumerate(shape) if is_widened(dot, side))
            self.widened_bytes += WIDENED_SLOTS * widened_rows * depth
        self.is_double_buffered = self.turns == 1 and self.columns + allocation.ring_columns <= TENSOR_COLUMNS
        self.has_rows = bool(facts.placement.reduced_rows) and all(
            has_room_for_rows(self.shape(dot)[0], plan.split, warpgroups) for dot, plan in facts.plans.items()
        )

    def shape(self, dot: Op) -> tuple[int, int]:
        """As the instruction sees it."""
        m, n = map(self.length, dot.result.shape[-2:])
        return (n, m) if self.facts.plans[dot].swapped else (m, n)

    def blocks(self, dot: Op) -> int:
        """Of rows, each of which takes an instruction of its own."""
        rows = self.shape(dot)[0]
        return rows // block_rows(rows)

    @property
    def slice_registers(self) -> int:
        sources = (group.sources[0] for group in self.facts.placement.slices)
        shapes = (self.shape(self.facts.placement.accumulators.of[source].dot) for source in sources)
        return max((min(m * n // (self.warpgroups * WARPGROUP), 2 * SLICE_REGISTERS) for m, n in shapes), default=0)

    def paired_loads(self, analysis: GridAnalysis, axis: int) -> list[Op]:
        """The loads of which each block of a pair along `axis` would hold half. There are none if it cannot pair."""
        plans, common = self.facts.plans, analysis.common_loads.get(axis, ())
        loads = [load for level in analysis.levels for load in level.loads]
        uses = self.facts.placement.accumulators.uses_of
        halves = halved_loads(plans)
        whole = {operand_source(dot.operands[plan.swapped]).producer for dot, plan in plans.items()}

        def only_multiplied(tile: Value) -> bool:
            return all(op in plans or (op.name == "arrange" and only_multiplied(op.result)) for op, _ in uses(tile))

        def is_plain(load: Op) -> bool:
            is_aligned = getattr(load.operands[0].type, "aligned", False) and contiguous_axis(load) is not None
            is_in_place = load.result in self.facts.in_place and only_multiplied(load.result)
            return load.name == "load" and is_aligned and is_in_place

        fits = all(suits_a_pair(*self.shape(dot)) for dot in plans)
        fits &= not (analysis.subtiles or analysis.staged_vectors)
        fits &= not any(x and x.is_signed for dot in plans for x in encodings_of(dot)) and not self.widened_bytes
        are_common = all(load in common and load not in whole for load in halves)
        return [load for load in loads if load in halves] if fits and are_common and all(map(is_plain, loads)) else []
