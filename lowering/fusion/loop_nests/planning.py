"""Plans one launch: which axes form its grid, which are held whole and which are looped over."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tkdsl.ir.core import Shape, Value
from tkdsl.lowering.fusion.loop_nests.collapsing import FEWEST_AXES, Run, axes_to_collapse
from tkdsl.lowering.fusion.loop_nests.elements import Elements, Indices, InOrder, MustStore
from tkdsl.lowering.fusion.loop_nests.exchanges import TOO_FAR_APART, moved_axes, repeated, unfusible
from tkdsl.lowering.fusion.loop_nests.nests import Nest, UserGrid
from tkdsl.lowering.fusion.loop_nests.nodes import (
    Access,
    Axis,
    Domain,
    Graph,
    Node,
    axes_in,
    in_order,
    lookups_in,
    volume,
    walk,
)
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Store, assign_loops
from tkdsl.lowering.fusion.loop_nests.refinement import Choice, Refiner, Style
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten, unflatten
from tkdsl.lowering.fusion.loop_nests.sub_axes import SubAxis
from tkdsl.lowering.fusion.loop_nests.tile_axes import CannotHold, choose_tiled, is_matmul
from tkdsl.lowering.fusion.partition.arrays import Arrays, Output, is_elementwise


class _Built(NamedTuple):
    """All that a graph depends on, besides the outputs."""

    choice: Choice
    answers: dict[tuple[Shape, bool], bool]  # whether reductions hold these lengths, inside a loop and outside any


class Planner(Refiner):
    """Plans one launch, in its usual style or in one of the others that apply."""

    def __init__(
        self, outputs: Sequence[Output], arrays: Arrays, within: UserGrid | None, overwritten: Collection[Value]
    ) -> None:
        self.arrays, self.within, self.overwritten = arrays, within, overwritten
        self.last_built = _Built(Choice(set()), {})
        self.usual: tuple[_Built, Nest] | None = None
        self.inlined = {out.value for out in outputs if out.window and arrays.stored.get(out.value) is out.window}
        wanted = [output.value for output in outputs]
        self.fused = arrays.upstream(wanted, lambda value: value in self.inlined or arrays.is_pending(value))
        ops = [arrays.definitions[value] for value in self.fused]
        self.has_reduction = any(op.name in ("reduce", "dot") for op in ops)
        self.has_dot = any(op.name == "dot" for op in ops)
        super().__init__(outputs, arrays, ops)
        self.uncollapsed = self.sub_axes
        self.may_collapse = not within and any(value.rank >= FEWEST_AXES for value in self.fused)
        self.is_sliding = any("sliding" in op.attributes for op in ops)
        self.collapsed: dict[SubAxis, list[SubAxis]] = {}  # each with the sub-axes that it stands for
        self.reduced_runs: dict[Shape, list[range]] = {}

    def other_styles(self) -> Iterator[Style]:
        """Yields the styles that the plans so far show to differ."""
        if self.has_wide_head:
            yield Style(holds_heads=True)
        for holds_thin in (False, True) if self.thin else (False,):
            if holds_thin:
                yield Style(holds_thin=True)
            if self.has_repeats:
                yield Style(True, holds_thin)
        if self.crossed and self.sizing.fits(self.crossed.length, self._longest_crossed()):
            yield Style(holds_crossed=True)

    def _longest_crossed(self) -> int:
        """Workers can share a row only if its elements meet in nothing but reductions."""
        chip, ops = self.sizing.chip, (self.arrays.definitions[value] for value in self.fused)
        is_plain = all(is_elementwise(op) or op.name in ("load", "arrange", "iota", "reduce", "dot") for op in ops)
        return max(chip.longest_row, chip.longest_shared_row if is_plain and not self.overwritten else 0)

    def plan(self, style: Style | None = None) -> Nest:
        """Raises `MustStore` for the arrays that cannot be fused into this launch."""
        self.style, self.has_repeats = style or Style(), False
        followed: InOrder | None = None  # the scan that the loop was made to run along
        while True:
            try:
                return self._attempt()
            except CannotHold as refusal:
                self.never_whole.add(refusal.length)
            except InOrder as refusal:
                if followed and self.inlined.issuperset(refusal.reasons):  # Storing it again would not help.
                    raise followed from None
                sub = self.sub_axis_of.get(refusal.axis)
                # Only one axis can be innermost, and it stays with the scan that is nearest the outputs.
                if sub is None or self.scanned or (refusal.flipped and not all(x.window for x in self.outputs)):
                    raise
                self.scanned[sub], followed = refusal.flipped, refusal

    def _attempt(self) -> Nest:
        if self.has_exchange and (reasons := unfusible(self.fused, self.inlined, self.arrays)):
            raise MustStore(reasons)
        per_output = [{sub for axis in sub_axes for sub in axis} for sub_axes in self.leading]
        everything = {sub for sub_axes in self.sub_axes for axis in sub_axes for sub in axis}
        if self.within:
            choice = Choice(everything, {sub for sub in everything if self._holds_in_grid((sub.length,))})
        else:
            choice = Choice(everything - set.intersection(*per_output) | set(self.scanned))
        if self.style.holds_thin:
            choice.whole_rows.update(filter(self._may_hold, self.thin))
        if self.style.holds_crossed and (row := self.crossed) and row.length not in self.never_whole:
            choice = Choice(choice.inner | {row}, {row}, crossed=(row.length,))
            if self.usual and self._builds_again(choice, self.usual[0]):
                return self.usual[1]
        graph, grid, stores = self._build(choice)
        if self.may_collapse:
            self.may_collapse = False
            if runs := axes_to_collapse(stores, list(grid.values()), self.is_sliding, self.sizing):
                for run in runs:
                    self._collapse(run)
                return self._attempt()
        if self.has_exchange and self._hold_exchanged(choice, stores):
            graph, grid, stores = self._build(choice)
        is_open = self.has_reduction and not (self.within or choice.crossed)
        if is_open and (better := self._refined(choice, grid, stores)) != choice:
            graph, grid, stores = self._build(better)
        nodes = list(walk(store.node for store in stores))
        if self.has_exchange and (reasons := repeated(nodes, grid.values(), self.fused, self.inlined, self.arrays)):
            raise MustStore(reasons)
        if self.style.holds_heads and not self._heads_fit(nodes):
            raise MustStore({})
        scope = assign_loops(graph, graph.root, [], stores)
        tiled = choose_tiled(scope.roots(), stores, self.sizing, self.within is not None)
        nest = Nest(graph, list(grid.values()), scope, tiled, self.outputs, stores, self.fused, nodes)
        if self.style == Style():
            self.usual = self.last_built, nest
        return nest

    def _collapse(self, run: Run) -> None:
        """Has later builds make one axis for `run`, unless another run has a part of it, or an output only a part."""
        domain = run[0].domain
        if run[0] in domain.axes:
            others = self.reduced_runs.setdefault(domain.lengths, [])
            own = range(domain.axes.index(run[0]), domain.axes.index(run[-1]) + 1)
            if all(set(own).isdisjoint(other) for other in others):
                others.append(own)
        parts = [self.sub_axis_of[axis] for axis in run if axis in self.sub_axis_of]
        counts = {sum(sub in parts for axis in sub_axes for sub in axis) for sub_axes in self.sub_axes}
        if counts - {0} == {len(run)}:
            self.collapsed[whole := parts[-1]._replace(length=volume(run))] = parts
            self.sub_axes = [
                [[whole if sub == parts[-1] else sub for sub in axis if sub not in parts[:-1]] for axis in sub_axes]
                for sub_axes in self.sub_axes
            ]

    def _builds_again(self, choice: Choice, built: _Built) -> bool:
        """Whether `choice` gives the same graph, as crossed rows do if they are short enough to be held anyway."""
        is_alike = (choice.inner, choice.whole) == (built.choice.inner, built.choice.whole) and not self.has_dot
        return is_alike and all(self._holds(choice, *asked) == answer for asked, answer in built.answers.items())

    def _heads_fit(self, nodes: Sequence[Node]) -> bool:
        matmuls = list(filter(is_matmul, nodes))
        wide = [x.length for node in matmuls for x in node.axes if x.whole and not self.sizing.is_short([x.length])]
        return self.sizing.has_room_for(wide, (node.operands[0].dtype for node in matmuls))

    def _hold_exchanged(self, choice: Choice, stores: Sequence[Store]) -> bool:
        """Holds whole the axes along which exchanged elements are read. Returns whether that changes `choice`."""
        changed = False
        for node in (node for node in walk(store.node for store in stores) if node.op == "exchange"):
            if not self.never_whole.isdisjoint(axis.length for axis in node.detail.axes):
                raise MustStore({self._storable(node.detail.array): TOO_FAR_APART})
            axes = in_order(moved_axes(node))
            lengths = tuple(axis.length for axis in axes)
            may_hold = axes and not self.within and self.never_whole.isdisjoint(lengths)
            chip, is_sorted = self.sizing.chip, node.operands[0].op == "sort"
            room = chip.longest_sort(node.dtype.itemsize) if is_sorted else chip.longest_row
            if may_hold and self.sizing.fits(volume(axes), room):
                choice.whole.update(self.sub_axis_of[axis] for axis in axes if axis in self.sub_axis_of)
                choice.whole_rows.update([lengths, lengths[-1:]])
                changed = True
        choice.inner |= choice.whole
        return changed

    def _storable(self, exchanged: Value) -> Value:
        """A sort that is being stored needs a tile even so. It is sure to get one if its operand is stored too."""
        return self.arrays.definitions[exchanged].operands[0] if exchanged in self.inlined else exchanged

    def _holds_in_grid(self, lengths: Shape) -> bool:
        assert self.within
        held = self.within.held
        return self.never_whole.isdisjoint(lengths) and all(n in held for n in lengths)

    def _holds(self, choice: Choice, lengths: Shape, in_loop: bool) -> bool:
        if self.within:
            return self._holds_in_grid(lengths) or bool(self.within.streams and self._may_hold(lengths))
        if choice.crossed:  # Down the columns of a square array, the lengths are the same.
            return lengths == choice.crossed and (in_loop or not self.is_square)
        return lengths in choice.whole_rows or (in_loop and len(lengths) == 1 and self._may_hold(lengths))

    def _build(self, choice: Choice) -> tuple[Graph, dict[SubAxis, Axis], list[Store]]:
        built = self.last_built = _Built(choice, {})

        def holds(lengths: Shape, parent: Domain) -> bool:
            if (asked := (lengths, parent.depth > 0)) not in built.answers:
                built.answers[asked] = self._holds(choice, *asked)
            return built.answers[asked]

        elements = Elements(self.arrays, self.inlined, holds)
        graph, stores, elements.has_matmuls = elements.graph, [], not choice.crossed
        elements.runs = self.reduced_runs
        shared = [sub for axis in self.leading[0] for sub in axis if sub not in choice.inner]
        grid = {sub: Axis(sub.length, graph.root) for sub in shared}
        for output, sub_axes, uncollapsed in zip(self.outputs, self.sub_axes, self.uncollapsed):
            inner = [sub for axis in sub_axes for sub in axis if sub in choice.inner]
            whole, looped = ([sub for sub in inner if (sub in choice.whole) == side] for side in (True, False))
            if looped and not output.window:
                raise MustStore({output.value: "its elements are moved within a tile"})
            looped.sort(key=self.scanned.__contains__)
            domain = elements.domain(graph.root, tuple(sub.length for sub in looped)) if looped else graph.root
            axes = grid | dict(zip(looped, domain.axes))
            axes |= zip(whole, elements.whole_axes(tuple(sub.length for sub in whole), ()))
            self.sub_axis_of |= {axis: sub for sub, axis in axes.items()}
            at = {d: d.length - 1 - axis.size if self.scanned.get(d) else axis.size for d, axis in axes.items()}
            for sub, parts in self.collapsed.items():
                if sub in axes:
                    axes[sub].is_gathered = True
                    at |= zip(parts, unflatten(at[sub], [part.length for part in parts]))
            indices = tuple(flatten([at[sub] for sub in axis], [d.length for d in axis]) for axis in uncollapsed)
            stores.append(self._store(output, indices, domain, elements))
        if elements.too_deep:
            raise MustStore(elements.too_deep)
        return graph, grid, stores

    def _store(self, output: Output, indices: Indices, domain: Domain, elements: Elements) -> Store:
        value, window, op = output.value, output.window, output.op
        if not window:
            return Store(elements.at(value, indices), Access(value, indices), domain, op.location, tile=value)
        if output.is_check:
            operands, axes = tuple(elements.at(operand, indices) for operand in op.operands), axes_in(*indices)
            node = elements.graph.node("placed", operands, axes, value.dtype, axes)
            return Store(node, Access(window.memory, ()), domain, op.location, check=op)
        if op.name == "scatter":
            source, *arrays = self.arrays.definitions[value].operands
            place, axes = elements.looked_up(arrays, indices), axes_in(*indices)
            operands = elements.at(source, indices), *(lookup.node for lookup in lookups_in(*place))
            node = elements.graph.node("placed", operands, axes, value.dtype, axes)
        else:
            node, place = elements.at(value, indices), window.locate(indices)
        overwrites, combine = window.memory in self.overwritten, op["combine"] if op.name == "scatter" else None
        return Store(node, Access(window.memory, place), domain, op.location, overwrites=overwrites, combine=combine)
