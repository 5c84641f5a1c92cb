"""Finds why a GPU's plan is far above its floor: SMs stand idle, or work is stored or repeated.

The ratio has three factors: idle SMs, work beyond what is needed, and the efficiency of the code that does the work.
A user can do nothing about the last, so it alone draws no warning.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from tkdsl.backends.cuda.prediction import LaunchPrediction, Prediction, floor_on, rates_of
from tkdsl.ir.analysis.loop_lengths import is_tape
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Note, Op, Value
from tkdsl.ir.ops import OPS, Effect
from tkdsl.lowering.floor import Floor, Rates
from tkdsl.lowering.floor.cliffs import FAR_ABOVE, SLOW_SECONDS, Cause, note_cliff, stored_cause
from tkdsl.lowering.floor.counting import SWEEPS, cost_of
from tkdsl.lowering.fusion.notes import SortNote, quote
from tkdsl.lowering.gpu.targets import Machine

TO_BLAME = 2  # the factor that the first two must make together
WORTH_NAMING = 1.4  # the factor of either one


def warn_of_cliff(
    prediction: Prediction, parsed: Function, notes: Sequence[Note], assumptions: Assumptions, machine: Machine
) -> None:
    if (seconds := prediction.seconds) <= SLOW_SECONDS:
        return
    floor = floor_on(machine, parsed, assumptions)
    if seconds <= FAR_ABOVE * floor.seconds or not floor.seconds:
        return
    # Passes over memory that the user's own host loop asks for are no fault of the plan.
    has_own_loop = any(op.name == "for" and not loops for op, loops in parsed.body.walk_with_loops())
    found = [_idleness(prediction, machine), _excess(prediction, floor, notes, rates_of(machine), has_own_loop)]
    if math.prod(max(factor, 1) for factor, _ in found) >= TO_BLAME:
        found.sort(key=lambda item: -item[0])
        note_cliff(seconds, floor, [cause for factor, cause in found if factor >= WORTH_NAMING])


def _idleness(prediction: Prediction, machine: Machine) -> tuple[float, Cause]:
    def idle_seconds(launch: LaunchPrediction) -> float:
        running = max(launch.seconds - launch.starts * machine.launch_seconds, 0)
        return launch.seconds - running * min(launch.blocks / machine.multiprocessors, 1)

    busy = prediction.seconds - sum(map(idle_seconds, prediction.launches))
    worst = max(prediction.launches, key=idle_seconds)
    if worst.starts * machine.launch_seconds > idle_seconds(worst) / 2:
        text = f"SMs stand idle between the {worst.starts:,} short launches of this grid"
        hint = "move the loop inside the grid, or give each launch more work"
    else:
        blocks = f"{worst.blocks} block{'' if worst.blocks == 1 else 's'}"
        text = f"a launch has only {blocks}, so most of the {machine.multiprocessors} SMs stand idle"
        hint = "give the grid more iterations, or write its long loop as a reduction or a scan, which blocks can share"
    return prediction.seconds / busy if busy > 0 else math.inf, Cause(text, worst.grid.location, hint)


def _is_arithmetic(op: Op) -> bool:
    """Indexing, comparing and selecting are how the code does its work, and so count towards its efficiency."""
    selects = op.name in ("maximum", "minimum") or op.attributes.get("kind") in ("max", "min")
    return op.name == "dot" or (any(result.dtype.is_float for result in op.results) and not selects)


def _passes_over(grid: Op, prediction: Prediction, is_counted: Callable[[Value], bool]) -> list[int]:
    """The bytes of some temporaries: once if `grid` reads one, and once if it writes it."""
    accesses = {(OPS[op.name].effect is Effect.WRITE, x) for op in grid.walk() for x in op.operands[:1]}
    return [prediction.temporaries.get(x, 0) for _, x in accesses if is_counted(x)]


def _checkpoint_bytes(grid: Op, prediction: Prediction, floor: Floor) -> float:
    """A loop's gradient has to keep states. Moving them is no fault, unless they outgrow the arguments and results."""
    return sum(nbytes for nbytes in _passes_over(grid, prediction, is_tape) if nbytes <= floor.bytes)


def _sorting_bytes(prediction: Prediction, notes: Sequence[Note]) -> float:
    """The floor takes intermediates to be free, but any sort or selection from long rows has to pass over some."""
    places = [note.location for note in notes if isinstance(note, SortNote)]

    def serves_sort(memory: Value) -> bool:
        return memory.producer is not None and memory.producer.location in places

    return sum(x.starts * sum(_passes_over(x.grid, prediction, serves_sort)) for x in prediction.launches)


def _excess(
    prediction: Prediction, floor: Floor, notes: Sequence[Note], rates: Rates, has_own_loop: bool
) -> tuple[float, Cause]:
    """The roofline time of the work that the launches do, over the floor."""
    spent: dict[str, dict[Op, float]] = defaultdict(lambda: defaultdict(float))  # by unit, and by the op to blame
    passes = {launch.grid: min(launch.starts, 1) if has_own_loop else launch.starts for launch in prediction.launches}
    for launch in prediction.launches:
        moved = launch.choice.estimate.dram_bytes - _checkpoint_bytes(launch.grid, prediction, floor)
        spent["dram"][launch.grid] = passes[launch.grid] * max(moved, 0) / rates.dram
        footprint = launch.choice.footprint
        for level in footprint.analysis.levels:
            times = launch.starts * footprint.iterations * footprint.repeats(level)
            for op in filter(_is_arithmetic, level.ops):
                if cost := cost_of(op):
                    count = footprint.elements(op.operands[0] if op.name in SWEEPS else op.result)
                    count *= footprint.capacity[op.operands[0].shape[-1]] if op.name == "dot" else 1
                    spent[cost.unit][op] += times * count * cost.each / getattr(rates, cost.unit)
    if has_own_loop:  # The floor counts one pass, and each of the loop's statements may ask for one.
        spent["dram"] = dict([max(spent["dram"].items(), key=lambda item: item[1])])
    unit = max(spent, key=lambda unit: sum(spent[unit].values()))
    total, culprit = sum(spent[unit].values()), max(spent[unit], key=spent[unit].__getitem__)
    factor = total / (floor.seconds + _sorting_bytes(prediction, notes) / rates.dram)
    if unit != "dram":
        text = f"work is repeated or padded, so that the arithmetic is {factor:,.1f} times what is needed"
        hint = "compute this once in a grid of its own, or use tiles that fit the data"
        return factor, Cause(text, culprit.location, hint)
    used = {memory: n for memory, n in prediction.temporaries.items() if memory in culprit.free_values()}
    largest = max(used, key=used.__getitem__, default=None)
    if largest and largest.producer and used[largest] * passes[culprit] > floor.bytes / 2:
        location = largest.producer.location
        return factor, stored_cause(quote(largest.name, location), location, used[largest], notes)
    text = f"loads are repeated, so that {total * rates.dram:,.0f} bytes move where {floor.bytes:,.0f} are needed"
    return factor, Cause(text, culprit.location, "load each array once, along its contiguous axis")
