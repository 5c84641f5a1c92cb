"""Runs the stages of a call: members that share compiled code in batches, and any others one by one."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdsl.backends.cuda.launch.array_libraries import is_torch
from tkdsl.backends.interface import Batch, Call, View, row_major, word_of
from tkdsl.frontend.lists.stages import Stage
from tkdsl.frontend.lists.values import ABSENT, ArrayList
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import uint8
from tkdsl.ir.sizes import evaluate, symbols
from tkdsl.language.values import same_kind
from tkdsl.runtime.arguments import Scalar, as_passed
from tkdsl.runtime.interop.arrays import allocator, as_result, view_of
from tkdsl.runtime.lists.plans import OWN, Binding, Described
from tkdsl.runtime.lists.programs import LIKE, Form, Forms, StageProgram
from tkdsl.runtime.variants import Variant

if TYPE_CHECKING:
    from tkdsl.runtime.kernel import Kernel

Allocator = Callable[[Any], tuple[Any, int]]
Caller = Callable[[StageProgram, list[Any]], Any]


def call_program(program: StageProgram, args: list[Any]) -> Any:
    return program._call(args, {})


@dataclass
class Arrays:
    """The state of one call. `words` has an address or a number's bits for each argument, or a vector of those."""

    binding: Binding
    args: Sequence[Any]
    words: Sequence[Any] = ()
    call: Caller = call_program
    # What the stages have made, by position; or at 0, if all members share it.
    made: dict[Value, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    addresses: dict[Value, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    temporaries: list[Any] = field(default_factory=list)

    def item(self, value: Value, position: int) -> Any:
        plan = self.binding.plan
        if value in self.made:
            return self.made[value][position if plan.is_own(value) else 0]
        return (
            plan.places[value].of(self.args, position)
            if value in plan.places
            else plan.number(value, self.args, position)
        )

    def column(self, value: Value, positions: list[int]) -> Any:
        if place := self.binding.plan.places.get(value):
            words = self.words[place.argument]
            return words if place.member is None else words[positions if place.member is OWN else place.member]
        made, addresses = self.made[value], self.addresses[value]
        own = positions if self.binding.plan.is_own(value) else [0]
        return [addresses[i] if i in addresses else view_of(made[i], value.name).pointer for i in own]  # type: ignore[union-attr]


@dataclass
class Members:
    """Those of one kind that a batch has in consecutive rows."""

    form: Form
    outputs: list[Value]
    positions: list[int] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    allocators: list[list[Allocator]] = field(default_factory=list)


class Group:
    """Members that share a variant, whatever their kinds."""

    def __init__(self, variant: Variant, members: list[Members], given: Collection[Value]) -> None:
        """Words are filled in on each call for the values in `given`, and for what earlier stages make."""
        calls = self.calls = [call for each in members for call in each.calls]
        self.variant, self.elements = variant, sum(_most_elements(call) for call in calls)
        self.run: Batch = variant.executable.batch(calls)  # type: ignore[union-attr]
        results = [0] * len(variant.result_dtypes)
        self.slots = np.array([[*map(word_of, call.arguments), *results] for call in calls], np.uint64)
        self.members = [replace(each, calls=[]) for each in members]
        self.columns = [
            [(i, x) for i, x in enumerate(each.form.inputs) if x in given or x.producer] for each in members
        ]


def _most_elements(call: Call) -> int:
    return max(math.prod(item.shape) for item in call.arguments if isinstance(item, View))


@dataclass
class Step:
    stage: Stage
    groups: list[Group] = field(default_factory=list)
    singles: list[tuple[int, Forms]] = field(default_factory=list)  # in order, with their positions
    vectors: list[Allocator] = field(default_factory=list)


class Steps:
    """How to run calls with the shapes, strides and overlaps of one. Without a back end, nothing is batched."""

    def __init__(
        self, kernel: Kernel, binding: Binding, given: Described, backend: Any, entangled: Collection[Any] | None
    ) -> None:
        """`entangled` has the family and position of each member that overlaps another, or is None if all may."""
        self.kernel, self.binding, self.plan = kernel, binding, binding.plan
        self.is_traced = backend is None
        places = [place for place in self.plan.every_place(given) if isinstance(place.of(given), View)]
        self.model = places[0] if places else None
        model: Any = self.model and self.model.of(given)
        self.model_view = model and View(None, 0, model.dtype, (), (), model.device)
        self.is_foreign = bool(model) and not (is_torch(model.owner) or isinstance(model.owner, np.ndarray | None))
        self._allocators: dict[Hashable, Allocator] = {}
        self.decisive = set(self.plan.decisive)
        can_batch = bool(model) and entangled is not None and hasattr(backend, "build_for_batches")
        self.steps = []
        for stage in self.plan.parsed.stages(not entangled and entangled is not None):
            self.steps.append(step := Step(stage))
            kinds = [None] if stage.family is None else self.plan.families[stage.family].kinds
            batches: dict[Variant, dict[Hashable, Members]] = defaultdict(dict)
            for kind, part in zip(kinds, stage.parts):
                if not part:
                    continue
                forms, alike = self.plan.forms(kernel, part, kind), dict[Hashable, Any]()
                for position in binding.positions[kind] if kind else [0]:
                    is_alone = entangled and (kind is None or (stage.family, position) in entangled)
                    may_batch = can_batch and forms.can_batch and not is_alone
                    if found := self._batched(forms, given, position, backend, alike) if may_batch else None:
                        form, variant, call, allocators = found
                        members = batches[variant].setdefault((kind, id(form)), Members(form, part.outputs))
                        members.positions.append(position)
                        members.calls.append(call)
                        members.allocators.append(allocators)
                        self.decisive |= forms.decisive
                    else:
                        step.singles.append((position, forms))
            step.singles.sort(key=lambda single: single[0])
            step.groups = [Group(variant, [*each.values()], self.plan.places) for variant, each in batches.items()]
            if step.groups:
                step.vectors = [self._allocator(given, self._shape(x.type, given, 0), x.dtype) for x in stage.vectors]

    def _allocator(self, given: Described, shape: tuple[int, ...], dtype: Any) -> Allocator:
        if (shape, dtype) not in self._allocators:
            self._allocators[shape, dtype] = allocator(self.model and self.model.of(given), shape, dtype)
        return self._allocators[shape, dtype]

    def _shape(self, type: Any, given: Described, position: int) -> tuple[int, ...]:
        lengths: list[Any] = [symbol for size in type.shape for symbol in symbols(size)]
        numbers = {symbol: self.plan.number(symbol, given, position) for symbol in lengths}
        return tuple(evaluate(size, numbers) for size in type.shape)

    def described(self, value: Value, given: Described, position: int) -> Any:
        """An argument as it is, or a stand-in for what an earlier stage makes."""
        if value in self.plan.places:
            return self.plan.places[value].of(given, position)
        if value is not LIKE and (value.producer is None):
            return Scalar(np.int64(self.plan.number(value, given, position)), weak=True)
        shape, model = self._shape(value.type, given, position), self.model and self.model.of(given)
        return View(model and model.owner, 0, value.dtype, shape, row_major(shape), model and model.device)

    def _batched(self, forms: Forms, given: Described, position: int, backend: Any, alike: dict[Hashable, Any]) -> Any:
        """The member's form, variant, call and allocators, which `alike` keeps for others with the same layouts."""
        inputs = {value: self.described(value, given, position) for value in (*forms.part.inputs, LIKE)}
        if (key := tuple(map(_facts, inputs.values()))) not in alike:
            shapes = [self._shape(type, given, position) for type in forms.results]
            form, items = forms.whole, inputs
            if (flat := forms.flat) and (vectors := _as_vectors([inputs[x] for x in flat.flattened], any(shapes))):
                form, items = flat, inputs | dict(zip(flat.flattened, vectors))
            arguments = [items[value] for value in form.inputs]
            alike[key] = found = form.program.variant_for_batches(arguments, backend)
            if found:
                call = Call(list(map(as_passed, arguments)), found[1], NotImplemented)
                results = zip(shapes, forms.results[: len(forms.part.outputs)])
                alike[key] = form, found[0], call, [self._allocator(given, shape, x.dtype) for shape, x in results]
        return alike[key]

    def run(self, arrays: Arrays) -> Any:
        model = self.model and self.model.of(arrays.args)
        for step in self.steps:
            for vector, allocate in zip(step.stage.vectors, step.vectors):
                arrays.made[vector][0], arrays.addresses[vector][0] = allocate(model)
            for group in step.groups:
                self._run_group(group, step.stage.vectors, arrays, model)
            if step.singles:
                self._run_singles(step, arrays, model)
        return self._returned(self.plan.parsed.returned, arrays, 0, model)

    def _empty(self, model: Any, shape: tuple[int, ...]) -> Any:
        if is_torch(model):  # which may be fake
            return model.new_empty(shape, dtype=sys.modules["torch"].uint8)
        return allocator(self.model_view, shape, uint8)(model)[0]

    def _run_group(self, group: Group, vectors: Sequence[Value], arrays: Arrays, model: Any) -> None:
        slots, first = group.slots.copy(), 0
        for members, columns in zip(group.members, group.columns):
            positions, results = members.positions, len(members.form.inputs)
            rows, first = slots[first : first + len(positions)], first + len(positions)
            for i, value in columns:
                rows[:, i] = arrays.column(value, positions)
            for i, value in enumerate(members.outputs):
                made, addresses = zip(*[allocators[i](model) for allocators in members.allocators])
                arrays.made[value].update(zip(positions, made))
                arrays.addresses[value].update(zip(positions, addresses))
                rows[:, results + i] = addresses
            for i, vector in enumerate(vectors, results + len(members.outputs)):
                rows[:, i] = arrays.addresses[vector][0] + vector.dtype.itemsize * np.array(positions)

        def reserve(nbytes: int) -> int:
            arrays.temporaries.append(block := self._empty(model, (nbytes,)))
            return view_of(block, "").pointer  # type: ignore[union-attr]

        group.run(slots, reserve)

    def _run_singles(self, step: Step, arrays: Arrays, model: Any) -> None:
        terms: dict[Value, dict[int, Any]] = {vector: {} for vector in step.stage.vectors}
        for position, forms in step.singles:
            form = forms.functional if self.is_traced else forms.whole
            args = [self._empty(model, ()) if x is LIKE else arrays.item(x, position) for x in form.inputs]
            results = arrays.call(form.program, args) or ()
            for value, result in zip(reversed(form.copied), reversed(results)):
                arrays.made[value][position if self.plan.is_own(value) else 0] = result
            for own, result in zip([*(arrays.made[x] for x in forms.part.outputs), *terms.values()], results):
                own[position] = result
        for vector, own in terms.items():
            if step.groups:
                for position, term in own.items():
                    arrays.made[vector][0][position] = term
            else:
                arrays.made[vector][0] = _library_of(own[0]).stack([*own.values()])

    def _returned(self, item: Any, arrays: Arrays, position: int, model: Any) -> Any:
        if isinstance(item, ArrayList):
            present = [(kind, x) for kind, x in zip(item.family.kinds, item.items) if x is not ABSENT]
            found = {
                i: self._returned(x, arrays, i, model) for kind, x in present for i in self.binding.positions[kind]
            }
            return item.container(found[i] for i in sorted(found))
        if isinstance(item, tuple | list):
            return same_kind(item, [self._returned(part, arrays, position, model) for part in item])
        if item is None:
            return None
        array = arrays.item(item, position)
        if self.is_foreign and type(array) is not type(model) and (view := view_of(array, "")):
            return as_result(view, view.dtype, replace(self.model_view, owner=model))
        return array


def _library_of(array: Any) -> Any:
    if is_torch(array):
        return sys.modules["torch"]
    return sys.modules["jax.numpy"] if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())) else np


def _facts(item: Any) -> Hashable:
    return (item.shape, item.strides, item.pointer % 16) if isinstance(item, View) else item.word


def _as_vectors(views: Sequence[View], has_results: bool) -> list[View] | None:
    """None unless all are dense, and in one order. That of results is row-major."""
    shape, count = views[0].shape, math.prod(views[0].shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1 and count]
    orders = {tuple(view.strides[axis] for axis in axes) for view in views}
    if has_results:
        orders.add(tuple(row_major(shape)[axis] for axis in axes))
    reach = 1
    for stride, axis in sorted(zip(min(orders), axes)):
        if stride != reach:
            return None
        reach *= shape[axis]
    return [replace(view, shape=(count,), strides=(1,)) for view in views] if len(orders) == 1 else None
