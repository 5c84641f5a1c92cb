"""Plans one launch: which axes form its grid, which are held whole and which are looped over."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tkdsl.errors import Location
from tkdsl.ir.core import LoopAxis, Shape, Value
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.collapsing import FEWEST_AXES, Run, axes_to_collapse
from tkdsl.lowering.fusion.loop_nests.crossed_sums import crossed_row
from tkdsl.lowering.fusion.loop_nests.elements import Elements, Indices, InOrder, MustStore
from tkdsl.lowering.fusion.loop_nests.exchanges import TOO_FAR_APART, moved_axes, repeated, unfusible
from tkdsl.lowering.fusion.loop_nests.indices import LONGEST_PACK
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
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Scope, Store, assign_loops
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten, unflatten
from tkdsl.lowering.fusion.loop_nests.tile_axes import CannotHold, choose_tiled, contiguous_axes, is_matmul
from tkdsl.lowering.fusion.partition.arrays import EXCHANGES, Arrays, Dimension, Output, is_elementwise


@dataclass(frozen=True)
class UserGrid:
    """A grid in the user's program, and the sizes that its tiles can hold whole.

    The grid reads each element of the array `streams` only once, so that array's producer is fused into the grid.
    """

    axes: Sequence[LoopAxis]
    held: Collection[Size]
    streams: Value | None = None


@dataclass(frozen=True, eq=False)
class Nest:
    """The plan of one launch or, inside a user's grid, of some loops."""

    graph: Graph
    grid: Sequence[Axis]
    scope: Scope
    tiled: frozenset[Axis]
    outputs: Sequence[Output]
    stores: Sequence[Store]
    fused: Sequence[Value]  # the arrays that it computes
    nodes: Sequence[Node]  # before online reductions rewrite them

    @property
    def location(self) -> Location | None:
        return self.outputs[-1].op.location

    @cached_property
    def has_matmul(self) -> bool:
        return any(map(is_matmul, self.nodes))

    @cached_property
    def reads(self) -> list[Access]:
        return [node.detail for node in self.nodes if node.op in ("read", "held")]

    @cached_property
    def sources(self) -> set[Value]:
        return {access.source for access in self.reads}

    @cached_property
    def written(self) -> set[Value]:
        return {store.place.source for store in self.stores if not store.tile}

    def clashes_with(self, other: Nest) -> bool:
        """Whether one reads what the other writes."""
        return bool(self.sources & other.written or other.sources & self.written)


class _SubAxis(NamedTuple):
    """An axis of the outputs, or one of the sub-axes that a reshape merged into that axis."""

    slot: int
    place: int
    length: Size


@dataclass
class _Choice:
    inner: set[_SubAxis]  # outside the grid
    whole: set[_SubAxis] = field(default_factory=set)  # those of `inner` that are held whole
    whole_rows: set[Shape] = field(default_factory=set)  # the lengths that reductions hold whole
    crossed: Shape = ()  # the length of the rows that are held, if their columns are reduced too


class _Built(NamedTuple):
    """All that a graph depends on, besides the outputs."""

    choice: _Choice
    answers: dict[tuple[Shape, bool], bool]  # whether reductions hold these lengths, inside a loop and outside any


class Style(NamedTuple):
    """The choices of a nest's shape that only its cost can decide."""

    flips_repeats: bool = False  # The axes that an outermost reduction lacks go to the grid, not a loop, or vice versa.
    holds_thin: bool = False  # A matmul's short K axis is held whole, so that a matmul inside it leaves that loop.
    holds_crossed: bool = False  # Rows are held whole, so that the loop which reduces their columns reduces them too.
    holds_heads: bool = False  # The wide outer axes of chained matmuls are held whole, so that the first runs once.


class Planner:
    """Plans one launch, in its usual style or in one of the others that apply."""

    def __init__(
        self, outputs: Sequence[Output], arrays: Arrays, within: UserGrid | None, overwritten: Collection[Value]
    ) -> None:
        self.outputs, self.arrays, self.within, self.overwritten = outputs, arrays, within, overwritten
        self.sizing = arrays.sizing
        self.style = Style()
        self.has_repeats = False
        self.thin: set[Shape] = set()
        self.has_wide_head = False
        self.crossed: _SubAxis | None = None  # along the rows of an array that is reduced along both its axes
        self.is_square = False
        self.never_whole: set[Size] = set()
        self.scanned: dict[_SubAxis, bool] = {}  # the sub-axes that scans run along, each with whether it is reversed
        self.sub_axis_of: dict[Axis | None, _SubAxis] = {}
        self.last_built = _Built(_Choice(set()), {})
        self.usual: tuple[_Built, Nest] | None = None
        self.inlined = {out.value for out in outputs if out.window and arrays.stored.get(out.value) is out.window}
        wanted = [output.value for output in outputs]
        self.fused = arrays.upstream(wanted, lambda value: value in self.inlined or arrays.is_pending(value))
        ops = [arrays.definitions[value] for value in self.fused]
        self.has_reduction = any(op.name in ("reduce", "dot") for op in ops)
        self.has_dot = any(op.name == "dot" for op in ops)
        self.has_exchange = any(op.name in EXCHANGES for op in ops)
        # Holding a matmul's axis whole specialises on its exact length, which would recompile for each sequence length.
        rows = (op.operands[0] for op in ops if op.name == "dot" and not _is_transposed(op.operands[0]))
        self.sequences = {value.shape[-2] for value in rows if not isinstance(value.shape[-2], int)}
        self.sub_axes = self.uncollapsed = _match_axes(outputs, arrays)
        self.may_collapse = not within and any(value.rank >= FEWEST_AXES for value in self.fused)
        self.is_sliding = any("sliding" in op.attributes for op in ops)
        self.collapsed: dict[_SubAxis, list[_SubAxis]] = {}  # each with the sub-axes that it stands for
        self.reduced_runs: dict[Shape, list[range]] = {}

    @property
    def leading(self) -> list[list[list[_SubAxis]]]:
        """Checks do not influence the choice of grid. They run in whichever grid the other outputs get."""
        return [sub_axes for out, sub_axes in zip(self.outputs, self.sub_axes) if not out.is_check] or self.sub_axes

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
            choice = _Choice(everything, {sub for sub in everything if self._holds_in_grid((sub.length,))})
        else:
            choice = _Choice(everything - set.intersection(*per_output) | set(self.scanned))
        if self.style.holds_thin:
            choice.whole_rows.update(filter(self._may_hold, self.thin))
        if self.style.holds_crossed and (row := self.crossed) and row.length not in self.never_whole:
            choice = _Choice(choice.inner | {row}, {row}, crossed=(row.length,))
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

    def _builds_again(self, choice: _Choice, built: _Built) -> bool:
        """Whether `choice` gives the same graph, as crossed rows do if they are short enough to be held anyway."""
        is_alike = (choice.inner, choice.whole) == (built.choice.inner, built.choice.whole) and not self.has_dot
        return is_alike and all(self._holds(choice, *asked) == answer for asked, answer in built.answers.items())

    def _heads_fit(self, nodes: Sequence[Node]) -> bool:
        matmuls = list(filter(is_matmul, nodes))
        wide = [x.length for node in matmuls for x in node.axes if x.whole and not self.sizing.is_short([x.length])]
        return self.sizing.has_room_for(wide, (node.operands[0].dtype for node in matmuls))

    def _hold_exchanged(self, choice: _Choice, stores: Sequence[Store]) -> bool:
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

    def _may_hold(self, lengths: Shape, is_summed: bool = True) -> bool:
        if not (self.never_whole | self.sequences).isdisjoint(lengths):
            return False
        is_head = self.style.holds_heads and len(lengths) == 1
        return self.sizing.is_short(lengths) or (is_head and self.sizing.is_wide_head(lengths[0], is_summed))

    def _holds(self, choice: _Choice, lengths: Shape, in_loop: bool) -> bool:
        if self.within:
            return self._holds_in_grid(lengths) or bool(self.within.streams and self._may_hold(lengths))
        if choice.crossed:  # Down the columns of a square array, the lengths are the same.
            return lengths == choice.crossed and (in_loop or not self.is_square)
        return lengths in choice.whole_rows or (in_loop and len(lengths) == 1 and self._may_hold(lengths))

    def _build(self, choice: _Choice) -> tuple[Graph, dict[_SubAxis, Axis], list[Store]]:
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

    def _refined(self, widest: _Choice, grid: dict[_SubAxis, Axis], stores: Sequence[Store]) -> _Choice:
        """Starts from the widest grid, and removes from it the axes along which reductions would be recomputed."""
        choice = _Choice(set(widest.inner), set(widest.whole), set(widest.whole_rows))
        nodes = list(walk(store.node for store in stores))
        reductions = [node for node in nodes if node.op == "reduce"]
        self._find_thin_matmuls(reductions)
        if self.outputs[1:] and not self.scanned and not self.has_exchange:
            row = crossed_row(reductions)
            self.crossed = self.sub_axis_of.get(row)
            down = (node.reduces_over for node in reductions if node.reduces_over and row in node.axes)
            self.is_square = any(row and domain.lengths == (row.length,) for domain in down)
        self._hold_short_axes(choice, grid, stores, reductions)
        self._loop_over_repeats(choice, grid, reductions)
        self._hold_rows(choice, nodes, reductions)
        return choice

    def _find_thin_matmuls(self, reductions: Sequence[Node]) -> None:
        """Finds the short K axes whose loops hold another matmul, as the rank of a low-rank adapter does."""
        dots = [node for node in reductions if node.is_dot and node.reduces_over]
        outer = {node.reduces_over for node in dots if not node.domain.depth}
        for node in (node for node in dots if node.domain in outer and len(node.domain.lengths) == 1):
            if self.sizing.likely_short(node.domain.lengths[0]):
                self.thin.add(node.domain.lengths)

    def _hold_short_axes(
        self, choice: _Choice, grid: dict[_SubAxis, Axis], stores: Sequence[Store], reductions: Sequence[Node]
    ) -> None:
        """Holds a short axis whole if inner work is invariant along it, as attention's scores are along V's width."""
        last = {sub_axes[-1][-1] for sub_axes in self.leading if sub_axes and sub_axes[-1]}

        def worth_holding(axis: Axis) -> bool:
            inside = [x for x in reductions if x.domain.depth > axis.domain.depth and axis not in x.axes]
            repeats = any(not axis.domain.depth or axis in reduction.domain.enclosing_axes() for reduction in inside)
            if repeats and any(x.is_dot for x in inside) and axis.length not in self.sequences:
                self.has_wide_head |= self.sizing.is_wide_head(axis.length)
            return (repeats or is_group(axis)) and self._may_hold((axis.length,), is_summed=False)

        def is_group(axis: Axis) -> bool:
            """Whether its loop finds a statistic of each run along it, such as a quantization group's scale."""
            own = (x.detail.axes for x in reductions if x.domain is axis.domain and axis not in x.axes)
            return bool(axis.domain.axes[1:]) and any([x.length for x in axes] == [axis.length] for axes in own)

        domains = dict.fromkeys([*(node.reduces_over for node in reductions), *(store.domain for store in stores)])
        innermost = [domain.axes[-1] for domain in domains if domain and domain.axes]
        choice.whole_rows.update((axis.length,) for axis in innermost if worth_holding(axis))
        choice.whole.update(sub for sub in choice.inner & last if (sub.length,) in choice.whole_rows)
        choice.whole.update(sub for sub, axis in grid.items() if sub in last and worth_holding(axis))
        choice.inner |= choice.whole

    def _loop_over_repeats(self, choice: _Choice, grid: dict[_SubAxis, Axis], reductions: Sequence[Node]) -> None:
        """Moves the axes that an outermost reduction lacks from the grid into a loop, unless it is cheap to repeat."""
        outer = {axis: sub for sub, axis in grid.items() if sub not in choice.inner}
        wide = {axis for axis in outer if axis.length != 1}
        outermost = [node for node in reductions if not node.domain.depth and wide - node.axes]
        leaders = [node for node in outermost if not _shares_loop_with(node, wide, reductions)]
        self.has_repeats = bool(outermost)
        if self.style.flips_repeats:
            leaders = [] if leaders else outermost
        if not leaders:
            return
        kept = max((node.axes for node in leaders), key=lambda axes: (len(axes), [axis in axes for axis in outer]))
        choice.inner.update(sub for axis, sub in outer.items() if axis in wide - kept)

    def _hold_rows(self, choice: _Choice, nodes: Sequence[Node], reductions: Sequence[Node]) -> None:
        """Holds whole the reduced rows that fit on chip, together with the outputs that are written along them."""
        looped = [[sub for axis in own for sub in axis if sub in choice.inner - choice.whole] for own in self.sub_axes]
        rewritten = [tuple(sub.length for sub in sub_axes) for sub_axes in looped]
        for lengths in dict.fromkeys(node.reduces_over.lengths for node in reductions if node.reduces_over):
            pairs = zip(looped, rewritten)
            along = [own for own, n in pairs if _is_written_along(n, lengths) and self.never_whole.isdisjoint(n)]
            if self._is_resident(lengths, nodes, bool(along)):
                choice.whole_rows.add(lengths)
                choice.whole.update(sub for sub_axes in along for sub in sub_axes)

    def _recomputes(self, lengths: Shape, nodes: Sequence[Node]) -> bool:
        """Whether each loop over `lengths` would compute a matmul with a long K axis."""
        inner = [x.reduces_over for x in nodes if x.is_dot and x.reduces_over and x.domain.lengths == lengths]
        return not all(self.sizing.is_short(domain.lengths) for domain in inner)

    def _is_resident(self, lengths: Shape, nodes: Sequence[Node], rewritten: bool) -> bool:
        """Persistent reduction: whether to hold the reduced rows on chip, so that they are read or computed once."""
        reductions = [node for node in nodes if node.reduces_over and node.reduces_over.lengths == lengths]
        fixed = all(isinstance(length, int) for length in lengths)
        if not reductions or not self.never_whole.isdisjoint(lengths):
            return False
        if any(map(is_matmul, nodes)):
            is_dear = fixed or (len(lengths) == 1 and self._recomputes(lengths, nodes))
            return rewritten and is_dear and self._may_hold(lengths)
        revisited = rewritten or any(node in reductions for outer in reductions for node in walk(outer.operands))
        if len(lengths) > 1 and not fixed and not (revisited and self.sizing.pads_little(lengths)):
            return False
        axis = reductions[0].detail.axes[-1]
        reads = [node for node in nodes if node.op == "read" and axis in node.axes]
        rank = max((len(read.axes) for read in reads), default=0)  # A vector beside a matrix does not make its rows.
        along_rows = axis in contiguous_axes(read.detail for read in reads if len(read.axes) == rank)
        return self.sizing.holds_row(math.prod(lengths)) if revisited and along_rows else self.sizing.is_short(lengths)


def _is_written_along(written: Shape, row: Shape) -> bool:
    """Whether an output's axes may run along a reduced row: one for one, or packing or pooling a few elements each."""
    return written == row or (len(written) == 1 and any((written[0] * k,) == row for k in range(2, LONGEST_PACK + 1)))


def _is_transposed(value: Value) -> bool:
    op = value.made_by("arrange")
    return op is not None and op["axes"][-2] == op.operands[0].rank - 1 and op["axes"][-1] is not None


def _shares_loop_with(reduction: Node, axes: Collection[Axis], others: Collection[Node]) -> bool:
    """Whether `reduction` is cheap, and shares a loop with one of `others` that runs for all of `axes` anyway."""
    hosts = (other for other in others if other.reduces_over is reduction.reduces_over and other.axes.issuperset(axes))
    return reduction.reduces_over is not None and not is_matmul(reduction.operands[0]) and any(hosts)


def _match_axes(outputs: Sequence[Output], arrays: Arrays) -> list[list[list[_SubAxis]]]:
    """Returns the sub-axes of each axis of each output. Axes that seem to correspond share their sub-axes."""
    slots: list[tuple[Size, Dimension]] = []
    matched: dict[Output, list[list[_SubAxis]]] = {}
    merges = {output: sum(len(x.sub_axes) > 1 for x in arrays.dimensions(output.value)) for output in outputs}
    for output in sorted(outputs, key=lambda output: (output.is_check, -merges[output], -output.value.rank)):
        value, taken = output.value, set[int]()
        sources = {dimension.source for dimension in arrays.dimensions(value) if dimension.source}
        matched[output] = []
        for axis, (length, dimension) in enumerate(zip(value.shape, arrays.dimensions(value))):
            if (length == 1 and not dimension.is_row) or (output.window and output.window.along[axis] is None):
                matched[output].append([])
                continue
            free = [i for i, (_, other) in enumerate(slots) if i not in taken and not _crosses(dimension, other)]
            free = [i for i in free if slots[i][1].source == dimension.source or slots[i][1].source not in sources]
            free.sort(key=lambda i: (slots[i][1].source != dimension.source, slots[i][0] != length))
            same = (i for i in free if output.window and arrays.sizing.equal(slots[i][0], length))
            # An axis of groups, such as a quantizer's scales have, runs with the groups that another axis merged.
            groups = (i for i in free if output.window and slots[i][1].sub_axes[:-1] == dimension.sub_axes)
            if (slot := next(same, None)) is not None:
                sub_axes = slots[slot][1].sub_axes
            else:
                sub_axes = dimension.sub_axes if output.window else (length,)
                if (slot := next(groups, len(slots))) == len(slots):
                    slots.append((length, dimension if output.window else Dimension((length,))))
            taken.add(slot)
            matched[output].append([_SubAxis(slot, i, n) for i, n in enumerate(sub_axes)])
    return [matched[output] for output in outputs]


def _crosses(a: Dimension, b: Dimension) -> bool:
    """Whether two axes run along different axes of one array."""
    return bool(a.source and b.source and a.source[0] is b.source[0] and a.source != b.source)
