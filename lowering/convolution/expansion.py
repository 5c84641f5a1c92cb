"""Replaces each convolution with its formula, and stores the images around it in the layout that suits it.

A convolution reads each element many times, so what it reads is stored first. Its elementwise epilogue fuses with it,
and is stored in turn where anything else needs it, unless that is only a reduction, or can read stored phases.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Memory, Note, Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import OPS, replaced, window_axes
from tkdsl.ir.ops.convolution import INPUT, OUTPUT, WEIGHT, in_roles
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, ceil_divide
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.convolution.costs import LANES, Layout, Problem, layout_for, prefers_channels_last
from tkdsl.lowering.convolution.formulas import Formula, Method
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.notes import ConvolutionNote, StoredNote, quote
from tkdsl.lowering.fusion.sizing import Sizing, byte_count
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import Uses, positions_along, source_of

Roles = tuple[int, ...]  # for each axis of an image, the axis of `[B, C, ...]` that it is


def _has_convolutions(function: Function) -> bool:
    return any(op.name == "conv" for op in function.body.walk())


def plain_convolutions(function: Function) -> Function:
    """Formulas for no target, which store nothing. They serve the analyses that do not know the op."""
    return _PlainExpander().run(function) if _has_convolutions(function) else function


def expand_convolutions(function: Function, assumptions: Assumptions, chip: Chip) -> Function | None:
    if not _has_convolutions(function):
        return None
    expander = _Expander(function, Sizing(function, assumptions, chip))
    function = expander.run(function)
    expander.scratch.become_results(function.body)
    expander.scratch.declare(function.body)
    return simplify(replace(function, notes=[*function.notes, *expander.notes]))


class _PlainExpander(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "conv":
            return self.copy(op)
        return [Formula(self, op, Method()).result([self[x] for x in op.operands], self.mapped(op.result.shape))]


def _images(op: Op) -> list[Value]:
    """The operands that are images. The one that the window slides over comes first."""
    return {INPUT: op.operands[1:], WEIGHT: op.operands, OUTPUT: op.operands[:1]}[op["gives"]]


def _has_phases(op: Op) -> bool:
    return op["gives"] == INPUT and any(axis.stride > 1 for axis in op["sliding"])


def _load_behind(value: Value) -> Op | None:
    return source_of(value, "arrange", "reshape").made_by("load")


def _has_channels_last(value: Value, axis: int = 1) -> bool:
    """Whether `value` views memory that is contiguous along `axis`."""
    while (op := value.made_by("arrange")) and op["axes"][axis] is not None:
        value, axis = op.operands[0], op["axes"][axis]
    if not (load := value.made_by("load")):
        return bool(value.made_by("reshape")) and axis == value.rank - 1
    memory = load.operands[0]
    assert isinstance(memory.type, Memory)
    return window_axes(load)[axis] == (memory.rank - 1 if memory.made_by("alloc") else memory.type.contiguous)


def _is_aligned(value: Value) -> bool:
    load = _load_behind(value)
    assert load
    memory = load.operands[0]
    assert isinstance(memory.type, Memory)
    if memory.made_by("alloc"):
        return memory.shape[-1] * memory.dtype.itemsize % VECTOR_BYTES == 0
    return memory.type.aligned


class _Expander(_PlainExpander):
    def __init__(self, function: Function, sizing: Sizing) -> None:
        super().__init__()
        self.sizing, self.chip, self.scratch = sizing, sizing.chip, Scratch(function)
        self.notes: list[Note] = []
        self.users = {block: Uses(block.ops).users for block in function.body.blocks()}
        self.homes = {op: block for block in self.users for op in block.ops}
        in_grids = {op for grid in function.grids() for op in grid.walk()}
        self.problems = {
            op: self._problem(op)
            for op in function.body.walk()
            if op.name == "conv" and op not in in_grids and self._has_known_sizes(op)
        }
        self.epilogues: dict[Value, Roles] = {}  # of the convolutions, as far as they have not been stored
        self.interleaved: set[Value] = set()  # the epilogues that start from stored phases
        self.copies: dict[tuple[Block, Value, Layout, Size], Value] = {}
        inner = [problem for op, problem in self.problems.items() if not _load_behind(_images(op)[0])]
        self.is_last = prefers_channels_last(inner, self.chip) if inner else None  # of the images that are stored

    def _has_known_sizes(self, op: Op) -> bool:
        return self.scratch.knows(*(size for value in (*op.operands, op.result) for size in value.shape))

    def _typical(self, value: Value) -> list[int]:
        return list(map(self.sizing.typical, value.shape))

    def _problem(self, op: Op) -> Problem:
        x, weight, y = map(self._typical, in_roles(op, op.operands, op.result))
        rate = self.chip.rates.on_tensor_cores(op.operands[0].dtype, op.attributes.get("precision"))
        return Problem.of(x, weight, y, op["gives"] == INPUT, bool(rate))

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = [self._convolved(op)] if op in self.problems else super().rewrite(op)
        if len(results) != 1:
            return results
        if roles := self._roles(op):
            self.epilogues[op.result] = roles
            if _has_phases(op) if op in self.problems else not self.interleaved.isdisjoint(op.operands):
                self.interleaved.add(op.result)
        users = self.users[self.homes[op]][op.result]
        is_read = any(op.result in _images(user) for user in users if user in self.problems)
        if is_read and not _load_behind(results[0]):
            return [self._stored(op.result, results[0], tuple(range(op.result.rank)), users, "a convolution reads it")]
        if roles and self._ends_epilogue(op.result, roles, users):
            return [self._stored(op.result, results[0], roles, users, "it ends a convolution's epilogue")]
        return results

    def _roles(self, op: Op) -> Roles | None:
        if op in self.problems:
            return None if op["gives"] == WEIGHT else tuple(range(op.result.rank))
        roles = next(filter(None, map(self.epilogues.get, op.operands)), None)
        if roles and op.name == "arrange" and None not in op["axes"]:
            return tuple(roles[axis] for axis in op["axes"])
        return roles if OPS[op.name].elementwise else None

    def _ends_epilogue(self, value: Value, roles: Roles, users: Sequence[Op]) -> bool:
        if [user.name for user in users] == ["reduce"]:
            return False
        if value in self.interleaved and all(user.name in ("slice", "take") for user in users):
            return False  # They can read the phases where those lie.
        lengths = dict(zip(roles, self._typical(value)))
        pixels = math.prod(lengths[role] for role in roles[2:])
        if roles[:2] == (0, 1) and lengths[0] > 1 and 1 < pixels < 2 * LANES and any(x.name == "store" for x in users):
            return True  # Its tiles must span several images, which the result's layout does not allow.
        goes_on = (x.name == "store" or (x.name == "arrange" and None not in x["axes"]) for x in users)
        return not all(flag or OPS[user.name].elementwise for flag, user in zip(goes_on, users))

    def _stored(self, old: Value, value: Value, roles: Roles, users: Sequence[Op], reason: str) -> Value:
        self.epilogues.pop(old, None)
        lengths = dict(zip(roles, self._typical(old)))
        shape = [lengths.get(role, 1) for role in range(max(*roles, 1) + 1)]
        order = [roles.index(role) for role in layout_for(shape, bool(self.is_last)).order(len(shape)) if role in roles]
        if any(user.name == "reshape" for user in users):
            order = sorted(order)
        nbytes = self.sizing.figure(byte_count(value))
        self.notes.append(StoredNote(quote(old.name, self.location), self.location, reason, nbytes))
        return self._through_memory(value, order)

    def _through_memory(self, value: Value, order: Sequence[int]) -> Value:
        """Fusion never forwards a padded load, so a launch ends here."""
        ordered, origin = self.arrange(value, order), [0] * value.rank
        memory = self.scratch.allocate(value.name or "image", value.dtype, ordered.shape, self.location).memory
        self.store(memory, ordered, origin, ordered.shape)
        loaded = self.load(memory, origin, ordered.shape, padded=True)
        return self.arrange(loaded, [order.index(axis) for axis in range(value.rank)])

    def _convolved(self, op: Op) -> Value:
        problem, images = self.problems[op], [self[x] for x in _images(op)]
        is_last = _has_channels_last(images[0])
        if problem.is_worth_transposing(is_last, self.chip):
            is_last = not is_last
        if self.is_last is None:
            self.is_last = is_last
        is_direct = problem.is_direct(is_last, self.chip)
        copies_rows = bool(self.chip.rates.tensor_cores) and is_last and not is_direct
        may_pad = copies_rows and op["groups"] == 1
        moved = {x: self._in_layout(x, is_last, may_pad and op["gives"] != WEIGHT) for x in images}
        operands = [moved.get(self[x], self[x]) for x in op.operands]
        stores_weights, has_taps_first = False, is_last
        if op["gives"] != WEIGHT:
            at = 0 if op["gives"] == INPUT else 1  # the weight's place among the operands, and its summed axis
            if not _load_behind(operands[at]) and not (is_last and not is_direct):
                operands[at] = self._through_memory(operands[at], range(op.result.rank))
            is_padded = operands[1 - at].shape != op.operands[1 - at].shape
            stores_weights = is_last and not is_direct and (is_padded or not self._is_in_order(op, operands[at]))
            has_taps_first |= _has_channels_last(operands[at], at) and problem.inputs > 1
        self.notes.append(ConvolutionNote(op.location, is_direct, is_last))
        method = Method(is_direct, is_last, has_taps_first and not is_direct, stores_weights, self.scratch)
        return Formula(self, op, method).result(operands, self.mapped(op.result.shape))

    def _is_in_order(self, op: Op, weight: Value) -> bool:
        """Whether a matmul can load tiles of the weight for one tap, as it lies."""
        if not _load_behind(weight) or (self.chip.rates.tensor_cores and not _is_aligned(weight)):
            return False
        is_pointwise = self.problems[op].taps == 1
        return is_pointwise or (not _has_phases(op) and (_has_channels_last(weight) or _has_channels_last(weight, 0)))

    def _in_layout(self, image: Value, is_last: bool, may_pad: bool) -> Value:
        """Copies an image that lies otherwise. With `may_pad`, channels of zeros make its rows whole vectors."""
        load, channels = _load_behind(image), image.shape[1]
        is_part = not (load and is_whole(load))  # What lies beside it in memory is no padding.
        if load and may_pad and not (_has_channels_last(image) and _is_aligned(image)):
            vector = VECTOR_BYTES // image.dtype.itemsize
            channels = ceil_divide(channels, vector) * vector
        elif not is_part and (_has_channels_last(image) == is_last or channels == 1):
            return image
        layout = layout_for(self._typical(image), is_last)
        if (key := (self.block, image, layout, channels)) not in self.copies:
            if channels != image.shape[1]:
                shape = replaced(image.shape, 1, channels)
                image = gather(self, image, [positions_along(self, shape, i) for i in range(image.rank)], shape, True)
            self.copies[key] = self._through_memory(image, layout.order(image.rank))
        return self.copies[key]
