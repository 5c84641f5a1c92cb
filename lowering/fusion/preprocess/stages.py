"""Finds chains of stages that each read the one before at several index patterns: butterflies, iterated stencils.

Inlining such a chain takes exponential time and work. So each stage's input becomes an `exchange`, which a tile
computes once and holds on chip. Where no tile can hold the elements that meet, every few stages go through memory.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Op, Tensor, Value
from tkdsl.ir.ops import OPS
from tkdsl.ir.ops.exchange import BlockShape
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, symbols
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.fusion.loop_nests.indices import LONGEST_PACK
from tkdsl.lowering.fusion.preprocess.block_shapes import Independence, independence_of
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import Uses
from tkdsl.lowering.union_find import UnionFind

# What it costs to compute a value once, counted in inlined copies of it.
COPIES_PER_EXCHANGE = 12
COPIES_PER_STORE = 27
LENIENCIES = (1, 1 / 3, 4)  # multiples of the first, at which rivals are made. More copies would be slow to compile.
FEWEST_MOVES = 4  # that can make a chain


class _Path(NamedTuple):
    """One way in which a value is read: through `ops`, by the next stage or by an op that is no part of a chain."""

    end: Stage | Op
    ops: tuple[Op, ...] = ()
    pattern: tuple[Hashable, ...] = ()  # equal for paths that read the same elements
    parts: tuple[int, ...] = ()  # which operand it is of each concatenation

    @property
    def scrambles(self) -> int:
        """How many gathers permute it. Each may double the size of the index's formula, as a remainder does."""
        return sum(op.name == "take" and not all(map(affine_of, indices_of(op))) for op in self.ops)


@dataclass(eq=False)
class Stage:
    """A value that is read at several index patterns."""

    value: Value
    paths: list[_Path]
    copies: Counter[Stage | Op]  # how often inlining would compute it for each reader
    sources: list[Stage] = field(default_factory=list)

    def moves(self) -> Iterator[Op]:
        """Yields the reshapes that make the value, and the moves by which it is read."""
        value = self.value
        while op := value.made_by("reshape"):
            yield op
            value = op.operands[0]
        yield from (op for path in self.paths for op in path.ops)

    def independence(self) -> Independence:
        """What its readers keep apart. Moves that follow the last stage as a whole, such as a transpose, are free."""
        routes = [path.ops for path in self.paths]
        if not any(isinstance(end, Stage) for end in self.copies) and len(routes) > 1:
            common = set(routes[0]).intersection(*routes)
            routes = [tuple(op for op in route if op not in common) for route in routes]
        return Independence.common(map(independence_of, {op for route in routes for op in route}))


def with_exchanges(function: Function, assumptions: Assumptions, chip: Chip, rivals: bool) -> list[Function | None]:
    """The function with its chains marked, or None if it has none. A short chain has `rivals`, inlined more or less."""
    moves = [op for op in function.body.walk() if op.name in ("slice", "take", "concatenate") or _pooled(op)]
    if len(moves) < FEWEST_MOVES:
        return [None]
    function = simplify(function)  # After CSE, the reads of one array share their operand.
    stages = _all_stages(function)
    if exact := _merged_rows(_all_chains(stages), assumptions):
        function = simplify(Rewriter(sizes=exact).run(function))
        stages = _all_stages(function)
    sizing, markers = Sizing(function, assumptions, chip), dict[Hashable, _Marker]()
    for leniency in LENIENCIES if rivals and any(stages) and not assumptions.is_tiny() else LENIENCIES[:1]:
        chains, marker = _all_chains(stages, leniency), _Marker()
        if leniency >= 1 or not _merged_rows(chains, replace(assumptions, guards=[])):  # A rival specialises nothing.
            for chain in chains:
                _place(chain, sizing, marker)
            markers.setdefault((frozenset(marker.exchanged), frozenset(marker.stored)), marker)
    return [marker.run(function) if marker.exchanged or marker.stored else None for marker in markers.values()]


def _all_stages(function: Function) -> list[list[Stage]]:
    """Of each block."""
    copied = _plain_copies(function.body)
    return [_stages(block, copied) for block in function.body.blocks()]


def _all_chains(stages: Iterable[Sequence[Stage]], leniency: float = 1) -> list[list[Stage]]:
    return [chain for own in stages for chain in _chains(own, leniency)]


def _merged_rows(chains: Iterable[Sequence[Stage]], assumptions: Assumptions) -> dict[Symbol, Size]:
    """Specialises on the length of rows that a chain merges, because `(m * K + k) // 16` does not simplify."""
    exact: dict[Symbol, Size] = {}
    for stage in (stage for chain in chains for stage in chain):
        for source, result in ((op.operands[0], op.result) for op in stage.moves() if op.name == "reshape"):
            row = as_symbol(source.shape[-1]) if source.rank > 1 else None
            is_merged = any(row in symbols(size) and size != source.shape[-1] for size in result.shape)
            if row and is_merged and row in assumptions.known and (length := assumptions.fix(row.size)) is not None:
                exact[row] = length
    return exact


def _pooled(op: Op) -> int:
    """Returns the terms of a reduction that is short enough to be unrolled, and so to read at that many patterns."""
    count = math.prod(op.operands[0].shape[axis] for axis in op["axes"]) if op.name == "reduce" else 0
    return count if isinstance(count, int) and count <= LONGEST_PACK else 0


def _plain_copies(body: Block) -> dict[Op, Value]:
    """Finds the arrays that are only stored whole and then loaded whole, as a gradient's concatenations are.

    Returns each such store and load, with the value that it copies.
    """
    users = Uses(body.ops).users
    found: dict[Op, Value] = {}
    for memory in (op.result for op in body.ops if op.name == "alloc"):
        names = [op.name for op in users[memory]]
        if names == ["store", "load"] and all(is_whole(op) and "padded" not in op.attributes for op in users[memory]):
            store, load = users[memory]
            if store.operands[1].type == load.result.type:
                found |= dict.fromkeys(users[memory], store.operands[1])
    return found


def _stages(block: Block, copied: Mapping[Op, Value]) -> list[Stage]:
    """Follows each read backwards, up to the nearest value that is read in other ways too."""
    paths: dict[Value, dict[_Path, None]] = defaultdict(dict)
    stages: list[Stage] = []
    for op in reversed(block.ops):
        later = [path for value in op.results for path in paths.pop(value, ())]
        if op in copied:
            paths[copied[op]].update({path._replace(ops=(op, *path.ops)): None for path in later})
            continue
        if later and len(op.results) == 1 and isinstance(op.result.type, Tensor) and _needs_one_copy(op, later):
            copies = Counter[Stage | Op]()
            for (end, *_), path in {(path.end, path.pattern, path.parts): path for path in later}.items():
                copies[end] += 1 << path.scrambles if path.scrambles > 1 else 1
            stages.append(Stage(op.result, later, copies))
            later = [_Path(stages[-1])]
        for i, operand in enumerate(op.free_values() if op.regions else op.operands):
            if operand.rank:
                paths[operand].update(dict.fromkeys(_through(op, i, later)))
    positional, kept = _positional(block), []
    for stage in reversed(stages):
        if stage.sources or stage.value not in positional:
            kept.append(stage)
            for end in (end for end in stage.copies if isinstance(end, Stage)):
                end.sources.append(stage)
    return kept


def _needs_one_copy(op: Op, paths: Sequence[_Path]) -> bool:
    if op.name in ("slice", "take") and not any(path.scrambles for path in paths):
        return False  # It is only a view, so its source is what would be computed again.
    if len({path.pattern for path in paths}) > 1 or len({path[1:] for path in paths}) > COPIES_PER_EXCHANGE:
        return True
    return len(paths[0].pattern) > 1 and paths[0].scrambles > 1


def _through(op: Op, position: int, later: Sequence[_Path]) -> Iterable[_Path]:
    """Returns the paths from one operand of `op`, given those from its result."""
    if OPS[op.name].elementwise:
        return later
    if terms := _pooled(op):
        return (_Path(x.end, (op, *x.ops), (term, *x.pattern), x.parts) for x in later for term in range(terms))
    pattern: tuple[Hashable, ...] = ()
    parts: tuple[int, ...] = ()
    if op.name == "slice":
        pattern = ((op.operands[0].shape, op["origin"], op["extent"]),)
    elif op.name == "take" and position == 0:
        pattern = (tuple(indices_of(op)),)
    elif op.name == "concatenate":  # Equal parts are all read at the same position.
        is_even = len({part.shape for part in op.operands}) == 1
        pattern, parts = ((op.result.shape, op["axis"], is_even or -position - 1),), (position,)
    elif op.name not in ("reshape", "arrange") or _adds_batch_axis(op):
        return [_Path(op)]
    return (_Path(path.end, (op, *path.ops), pattern + path.pattern, parts + path.parts) for path in later)


def _adds_batch_axis(op: Op) -> bool:
    """Whether `op` repeats a whole array, such as a table of twiddle factors, which is then no part of the chain."""
    sources = (axis for axis, size in zip(op.attributes.get("axes", ()), op.result.shape) if size != 1)
    return next(sources, 0) is None


def _positional(block: Block) -> set[Value]:
    found: set[Value] = set()
    for op in block.ops:
        if not op.regions and all(x in found or (isinstance(x.type, Tensor) and not x.rank) for x in op.operands):
            found.update(value for value in op.results if isinstance(value.type, Tensor))
    return found


class _Inlining:
    """Counts, for each reader, the copies of every earlier stage that inlining would give it."""

    def __init__(self) -> None:
        self.copies: dict[Stage | Op, Counter[Stage]] = defaultdict(Counter)

    def exceeds(self, stage: Stage, limit: float) -> bool:
        """Inlines `stage` into its readers, but not the stages before it if that makes more than `limit` copies."""
        earlier = self.copies[stage]
        # Even if each reader needs one copy, a long chain with a reader at each stage is copied for all of them.
        is_over = max(len(earlier), max(earlier.values(), default=0) * max(stage.copies.values())) > limit
        for end, count in stage.copies.items():
            self.copies[end][stage] += count
            if not is_over:
                self.copies[end].update({source: count * copies for source, copies in earlier.items()})
        return is_over


def _chains(stages: Sequence[Stage], leniency: float) -> list[list[Stage]]:
    """Returns the sets of connected stages that are too costly to inline, each in program order."""
    inlining = _Inlining()
    costly = [stage for stage in stages if inlining.exceeds(stage, leniency * COPIES_PER_EXCHANGE)]
    repeated = {stage for copies in inlining.copies.values() for stage, count in copies.items() if count > 1}
    repeated.update(costly)
    connected: UnionFind[Stage] = UnionFind()
    members: dict[Stage, None] = {}
    for stage in stages:
        stage.sources = [source for source in members if stage in source.copies]
        if stage.sources or stage in repeated:  # A chain does not start at an array that is merely split in parts.
            members[stage] = None
            for source in stage.sources:
                connected.union(source, stage)
    chains: dict[Stage, list[Stage]] = {connected.find(stage): [] for stage in costly if stage in members}
    for stage in members:
        chains.get(connected.find(stage), []).append(stage)
    return list(chains.values())


@dataclass(eq=False)
class _Group:
    """Consecutive stages whose elements meet only within blocks that a tile can hold."""

    independence: Independence
    stages: list[Stage]


def _place(chain: Sequence[Stage], sizing: Sizing, marker: _Marker) -> None:
    """Grows each group for as long as its blocks fit on chip. What passes from one group to another is stored."""
    room = sizing.chip.longest_row // _words_per_position(chain)
    groups: dict[Stage, _Group] = {}
    inlining = _Inlining()
    for stage in chain:
        own = _Group(stage.independence(), [stage])
        joined = [*dict.fromkeys(groups[source] for source in stage.sources if source in groups), own]
        for parts in (joined, [own]):
            independence = Independence.common(part.independence for part in parts)
            members = [member for part in parts for member in part.stages]
            shapes = {member.value.shape for member in members}
            if all(sizing.fits(independence.footprint(shape), room) for shape in shapes):
                groups |= dict.fromkeys(members, _Group(independence, members))
                if parts is not joined:
                    marker.stored.add(stage.value)
                break
        else:
            if inlining.exceeds(stage, COPIES_PER_STORE):
                marker.stored.add(stage.value)
    for stage, group in groups.items():
        marker.exchanged[stage.value] = group.independence.block_of(stage.value.shape)
        for op in stage.moves():
            if op.name in ("reshape", "concatenate"):
                marker.on_chip[op] = group.independence.block_of(op.result.shape)
            elif op.name == "load":
                marker.bypassed[op.operands[0]] = None


def _words_per_position(chain: Sequence[Stage]) -> int:
    """Returns the most 32-bit words that stages of equal depth hold together, as real and imaginary parts do."""
    depths: dict[Stage, int] = {}
    words = Counter[int]()
    for stage in chain:
        depths[stage] = 1 + max((depths[source] for source in stage.sources), default=0)
        words[depths[stage]] += math.ceil(stage.value.dtype.itemsize / 4)
    return max(words.values())


class _Marker(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.stored: set[Value] = set()
        self.exchanged: dict[Value, BlockShape] = {}
        self.on_chip: dict[Op, BlockShape] = {}
        self.bypassed: dict[Value, Value | None] = {}  # memory that a chain need not go through, and what it holds

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "store" and op.operands[0] in self.bypassed:
            self.bypassed[op.operands[0]] = self[op.operands[1]]
            return []
        if op.name == "load" and (held := self.bypassed.get(op.operands[0])):
            return [held]
        results = self.copy(op, block=self.mapped(self.on_chip[op])) if op in self.on_chip else self.copy(op)
        return [self._exchanged(old, new) for old, new in zip(op.results, results)]

    def _exchanged(self, old: Value, new: Value) -> Value:
        new.name = old.name
        if old in self.stored:
            new = self.value("exchange", [new], new.type, block=None)
            new.name = old.name
        if old in self.exchanged:
            return self.value("exchange", [new], new.type, block=self.mapped(self.exchanged[old]))
        return new
