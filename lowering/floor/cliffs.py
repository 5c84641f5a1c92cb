"""The warning for a cliff: a plan that takes long, and several times its floor, for a cause that the user can see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.errors import Location
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Note
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.floor.counting import Floor, Rates, floor_of
from tkdsl.lowering.fusion.notes import StoredNote, StripMiningNote
from tkdsl.lowering.fusion.sorting.tile_costs import tile_sort_ops
from tkdsl.lowering.performance_warnings import note_performance_warning

SLOW_SECONDS = 100e-6
FAR_ABOVE = 4  # times the floor


class Cause(NamedTuple):
    text: str
    location: Location | None
    hint: str


def stored_cause(name: str, location: Location | None, nbytes: float, notes: Sequence[Note]) -> Cause:
    """Fusion's note on the line that made the array, if there is one, gives the reason."""
    own = (x for x in notes if isinstance(x, StoredNote | StripMiningNote) and x.location == location)
    name, reason = next(((note.name, f", because {note.reason}") for note in own), (name, ""))
    hint = "reorder the math so that it is reduced before it is used again, or loop over it with `tk.tiles`"
    return Cause(f"{name} is stored ({nbytes:,.0f} bytes){reason}", location, hint)


def warn_of_stored(parsed: Function, planned: Function, assumptions: Assumptions, chip: Chip) -> None:
    """For a CPU, whose time no model predicts: writing and reading what fusion stores is the least that it takes."""
    stored = [note for note in planned.notes if isinstance(note, StoredNote)]
    if (seconds := 2 * sum(note.nbytes for note in stored) / chip.rates.memory) <= SLOW_SECONDS:
        return
    largest, own = max(stored, key=lambda note: note.nbytes), chip.rates
    rates = Rates(tensor=2 * own.matmul, alu=2 * own.matmul, special=own.special, dram=own.memory)
    floor = floor_of(parsed, assumptions, rates, chip)
    if seconds > max(FAR_ABOVE * floor.seconds, _sorting_seconds(parsed, assumptions, chip)):
        note_cliff(seconds, floor, [stored_cause(largest.name, largest.location, largest.nbytes, stored)])


def _sorting_seconds(parsed: Function, assumptions: Assumptions, chip: Chip) -> float:
    """Any sort takes far longer than its floor. What is stored beside it is no cliff, unless that doubles the time."""
    typical, ops = Assumptions(assumptions.known, for_call=False).typical, 0.0
    for op in (op for op in parsed.body.walk() if op.name == "topk"):
        source = op.operands[0]
        each = tile_sort_ops(max(typical(source.shape[op["axis"]]), 1), typical(op["k"]), 8, source.dtype.bits, chip)
        ops += each * typical(math.prod(source.shape))
    return ops / chip.rates.arithmetic


def note_cliff(seconds: float, floor: Floor, causes: Sequence[Cause]) -> None:
    """The greatest cause comes first, and gives the line."""
    times = f"about {seconds * 1e6:,.0f} us, where its arithmetic and bytes need {floor.seconds * 1e6:,.1f}"
    message = f"this kernel is predicted to take {times}: {'; and '.join(cause.text for cause in causes)}"
    note_performance_warning(message, causes[0].location, causes[0].hint)
