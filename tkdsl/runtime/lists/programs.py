"""The stages of a kernel with lists, as programs that can be called on one member, or built for batches of them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tkdsl.backends.interface import NotBatchable, View
from tkdsl.errors import CompileError, InternalError
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.frontend.lists.flattening import flatten
from tkdsl.frontend.lists.stages import Part
from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.dtypes import uint8
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import as_symbol, evaluate, symbols
from tkdsl.ir.text import to_text
from tkdsl.runtime import failures
from tkdsl.runtime.arguments import Formals, Given, kind_of, new_size
from tkdsl.runtime.dispatch import Dispatcher, Found
from tkdsl.runtime.variants import Variant

if TYPE_CHECKING:
    from tkdsl.runtime.kernel import Kernel
    from tkdsl.runtime.lists.plans import Plan

# Code for members of any size is tuned for these shapes. It has no guards on sizes, and so no size classes.
TYPICAL_SHAPES = {0: (), 1: (1 << 22,), 2: (2048, 1024)}
TYPICAL_LENGTH = 512  # of a vector with a number for each member
# A stage that reads no array takes this one, which tells it the library and the device of its results.
LIKE = Value(Memory(uint8, ()), "like")
_FLAT = new_size("n")


class StageProgram(Dispatcher):
    """`typical` has the shapes to tune for, by rank. Other ranks are built for size classes, as any kernel is."""

    def __init__(self, function: Function, typical: Mapping[int, tuple[int, ...]], strict: bool) -> None:
        super().__init__([value.name for value in function.parameters], None, strict)
        self.__name__, self.function, self.typical = function.name, function, typical
        self._for_batches: dict[Hashable, list[Variant] | None] = {}

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        """A copy over this call's symbols, with its layouts."""
        pairs: list[Any] = [(old, new.value) for old, new in zip(self.function.parameters, formals.arguments)]
        axes = [(as_symbol(a), b) for old, new in pairs for a, b in zip(old.shape, new.shape)]
        renamed = {size: next(new for old, new in axes if old is size) for size in self.function.sizes}
        copier = Rewriter(sizes=renamed)  # type: ignore[arg-type]
        for old, new in sorted(pairs, key=lambda pair: isinstance(pair[0].type, Memory)):  # shapes may name scalars
            if isinstance(old.type, Memory):
                new = Value(replace(new.type, shape=copier.mapped(old.shape)), new.name)
            new.low, new.high = old.low, old.high
            copier.bind(old, new)
        copier.visit_all(self.function.body.ops)
        sizes: list[Any] = list(dict.fromkeys(map(as_symbol, renamed.values())))
        return replace(self.function, parameters=[copier[old] for old, _ in pairs], sizes=sizes, body=copier.block)

    def variant_for_batches(self, given: Sequence[Given], backend: Any) -> Found | None:
        views = [item for item in given if isinstance(item, View)]
        layouts = tuple(kind_of(item, backend) for item in given), tuple(map(backend.layout_facts, views))
        for is_open in (True, False) if all(len(view.shape) in self.typical for view in views) else (False,):
            key = backend, layouts, is_open
            with self._compiling():
                variants = self._for_batches.setdefault(key, [])
                found = variants and _find(variants, given, is_open)
                if variants is not None and not found and not (is_open and variants):
                    built = self._build_for_batches(given, backend, is_open)
                    variants = self._for_batches[key] = [*variants, built] if built else None
                    found = variants and _find(variants, given, is_open)
            if found:
                found[0].check(found[1])
                return found
        return None

    def _build_for_batches(self, given: Sequence[Given], backend: Any, is_open: bool) -> Variant | None:
        variant, _ = self._parsed(given, {}, backend)
        formals = variant.formals
        if is_open:
            arrays = [x.value for x in formals.arguments if x.value and isinstance(x.value.type, Memory)]
            typical: Any = {as_symbol(size): n for x in arrays for size, n in zip(x.shape, self.typical[x.rank])}
            formals.assumptions = Assumptions(typical, for_call=False)
        with failures.building(variant.function, formals.assumptions, lambda: backend):
            try:
                variant.executable = backend.build_for_batches(variant.function, formals.assumptions)
            except InternalError:
                raise
            except (NotBatchable, CompileError):  # A call on one member reports what is wrong, if anything.
                return None
        return variant


def _find(variants: Sequence[Variant], given: Sequence[Given], is_open: bool) -> Found | None:
    for variant in variants:
        sizes = variant.formals.bind(given)
        if variant.suits(sizes) and (not is_open or _allocations_fit(variant, sizes)):
            return variant, sizes
    return None


def _allocations_fit(variant: Variant, sizes: dict[Value, Any]) -> bool:
    """Without a call's sizes, a GPU's code takes its allocations to be aligned, and adds no guard."""
    lowered = getattr(variant.executable, "function", None) or variant.executable.module.function  # type: ignore[union-attr]
    for memory in (op.result for op in lowered.body.walk() if op.name == "alloc" and op.result.type.aligned):
        if any(symbol not in sizes for size in memory.shape for symbol in symbols(size)):
            return False
        *outer, row = shape = [evaluate(size, sizes) for size in memory.shape]
        if 0 in shape or (max(outer, default=1) > 1 and row * memory.dtype.itemsize % VECTOR_BYTES):
            return False
    return True


@dataclass
class Form:
    """A program, and the plan's values to call it on. Those in `flattened` are passed as vectors."""

    program: StageProgram
    inputs: list[Value]
    flattened: Sequence[Value] = ()
    copied: Sequence[Value] = ()  # those whose new contents are its last results


class Forms:
    """The ways to run one part of a stage."""

    def __init__(self, kernel: Kernel, plan: Plan, part: Part, position: Value | None) -> None:
        self.kernel, self.part, function = kernel, part, part.function
        self.sources = dict(zip(function.parameters, part.inputs))
        self.results = [value.type for value in function.body.yielded]
        self.typical: dict[int, tuple[int, ...]] = TYPICAL_SHAPES
        self.can_batch = not any(op.name in ("dot", "print") for op in function.body.walk())
        if position is None:  # Of the work that is done once, only what follows the lists' lengths must not specialize.
            shapes = [x.shape for x in (*function.parameters, *function.body.yielded)]
            lengths = {symbol for shape in shapes for size in shape for symbol in symbols(size)}
            self.can_batch &= bool(lengths) and lengths <= plan.lengths.keys()
            self.typical = {0: (), 1: (TYPICAL_LENGTH,)}
        else:
            shared = [
                x for x in written_memory(function.body) if x in self.sources and not plan.is_own(self.sources[x])
            ]
            self.can_batch &= all(
                _is_at(op, position) for op in function.body.walk() if set(op.operands[:1]) & {*shared}
            )
        self.whole = self._form(function, self.sources)

    @functools.cached_property
    def flat(self) -> Form | None:
        if self.typical is not TYPICAL_SHAPES or not (found := flatten(self.part.function, _FLAT)):
            return None
        function, shape = found
        form = self._form(function, dict(zip(function.parameters, self.part.inputs)))
        arrays = [(old, source) for old, source in self.sources.items() if isinstance(old.type, Memory)]
        return replace(form, flattened=[source for old, source in arrays if old.shape == shape])

    @functools.cached_property
    def functional(self) -> Form:
        """For autograd: it leaves what earlier stages made as it is, and returns updated copies after its results."""
        function, copier = self.part.function, Rewriter()
        written = written_memory(function.body)
        if not (updated := [x for x, source in self.sources.items() if x in written and source.producer]):
            return self.whole
        copier.location = function.location
        for old in updated:
            copier.bind(old, new := copier.value("alloc", [], Memory(old.dtype, old.shape), fill=None))
            copier.store(new, copier.load(old, [0] * old.rank, old.shape), [0] * old.rank, old.shape)
        copier.visit_all(function.body.ops[:-1])
        copier.add("return", [copier[x] for x in (*function.body.yielded, *updated)], single=False)
        form = self._form(replace(function, body=copier.block), self.sources)
        return replace(form, copied=[self.sources[x] for x in updated])

    @functools.cached_property
    def decisive(self) -> set[Value]:
        """The inputs on which branches, shapes and addresses depend, and so the checks and allocations of a call."""
        body = self.part.function.body
        steering = [x for op in body.walk() for x in (op.operands if op.regions else ())]
        steering += [x for op in body.walk() if op.name != "index" for x in op.symbols()]
        steering += [x for op in body.walk() if op.name in ("gather", "scatter", "take") for x in op.operands[1:]]
        return {self.sources[x] for x in backward_slice(steering, body.ops) if x in self.sources}

    def _form(self, function: Function, sources: dict[Value, Value]) -> Form:
        """Integers that are the lengths of its arrays become sizes. Programs that read alike are compiled once."""
        arrays = [x for x in function.parameters if isinstance(x.type, Memory)]
        sizes: list[Any] = list(dict.fromkeys(filter(None, (as_symbol(size) for x in arrays for size in x.shape))))
        used = {x for op in function.body.walk() for x in op.inputs()}
        used.update(symbol for x in arrays for size in x.shape for symbol in symbols(size))  # type: ignore[misc]
        parameters = [
            *(arrays or [LIKE]),
            *(x for x in function.parameters if x in used and x not in (*arrays, *sizes)),
        ]
        function = replace(function, parameters=parameters, sizes=sizes)
        key = to_text(function), self.typical is TYPICAL_SHAPES, *(op.location for op in function.body.ops[-2:-1])
        programs, kernel = self.kernel._for_lists, self.kernel
        if key not in programs:
            programs[key] = StageProgram(function, self.typical, kernel.strict)
        program = programs[key]._bound_to(kernel._backend) if kernel._backend else programs[key]
        return Form(program, [sources.get(parameter, LIKE) for parameter in parameters])


def _is_at(access: Op, position: Value) -> bool:
    """Whether it touches only the member's own row."""
    is_window = access.name in ("load", "store") and access["origin"]
    return bool(is_window) and access["origin"][0] == position.size and access["extent"][0] is None
